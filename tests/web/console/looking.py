"""Finding things on a page as a person does."""

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def rows(page, title):
    return card(page, title).locator("tbody tr")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).press("Enter")


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).click()


def is_wider_than_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
