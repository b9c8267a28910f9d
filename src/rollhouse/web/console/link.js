// Every choice is in the link, as `#/page/subject?choices`. Each change is one step for the Back button.

const LAST_PAGE = 20000;

export function currentPlace() {
  const [path, ...query] = location.hash.slice(2).split("?");
  const decoded = (part) => new URLSearchParams(`p=${part}`).get("p");
  const [page, subject] = path.split("/").map(decoded);
  return { page, subject, choices: new URLSearchParams(query.join("?")) };
}

// A choice is a value or a list of them, and null leaves it out.
export function linkTo(page, subject, changes = {}, start = "") {
  const choices = new URLSearchParams(start);
  for (const [name, values] of Object.entries(changes)) {
    choices.delete(name);
    for (const value of [values ?? []].flat()) choices.append(name, value);
  }
  return `#/${page}${subject ? `/${encodeURIComponent(subject)}` : ""}${choices.size ? `?${choices}` : ""}`;
}

// Any other change leads back to the first page of rows, unless it only changes how they are shown.
export function choose(changes) {
  const { page, subject, choices } = currentPlace();
  const paging = Object.keys(changes).every((name) => LOOKS.includes(name)) ? {} : { page: null };
  location.hash = linkTo(page, subject, { ...paging, ...changes }, choices);
}

export const toggled = (list, item) => (list.includes(item) ? list.filter((each) => each !== item) : [...list, item]);

export const pageNumber = (choices) => Math.min(LAST_PAGE, Math.max(1, Number.parseInt(choices.get("page")) || 1));

// The choices that need nothing new from Rollhouse.
export const LOOKS = ["hide", "zoom"];
