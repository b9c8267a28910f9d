"""Names for the table and its columns, and what the words of a field's name say about its values."""

import re
import unicodedata
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from rollhouse.model.pipeline import OWN_PREFIX
from rollhouse.sql.quoting import quote

_LONGEST_BYTES = 90
_RESERVED = """all and any array as between by case cast check constraint cube distinct else end except exists false
final foreign format from group having in index inf infinity interval intersect is join like limit nan not null offset
on or order prewhere primary projection rollup select settings table then top true union using when where window with"""
_THINGS = """customer client user member driver rider employee product item article order invoice ticket session trip
ride transaction vehicle station sensor shop merchant tenant campaign room line route kunde"""
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i", "%": " pct ", "#": " no "})
_SUFFIXES = r"(?i)(\.(csv|tsv|tab|txt|log|(geo|nd)?jsonl?|parquet|snappy|gz|bz2|xz|zst))+$|\.\w{1,7}$"


class Meaning(Enum):
    """What a name may stand for, with the words that say so."""

    CODE = """zip zipcode postcode postal postalcode plz psc phone telephone tel mobile fax code sku ean isbn upc gtin
        iban ssn pin barcode version account card fips vin imei msisdn serial telefon postleitzahl"""
    ID = "id ids uid uuid guid key no nr num number ref index idx seq sequence hash port pid flight kundennummer nummer"
    COORDINATE = "lat latitude lon lng long longitude coordinates coords x y z"
    CATEGORY = """year yr month day weekday dow week quarter hour minute status type kind category class level tier
        grade priority zone region country city state currency method channel platform device browser os plan gender
        sex group color colour language locale segment source brand department store vendor floor land stadt jahr
        monat"""
    RATIO = """rate ratio pct percent percentage share fraction probability multiplier factor score rating stars rank
        avg average mean median temp temperature humidity pressure speed altitude elevation height ctr surge margin
        mag magnitude percap dir direction bearing heading"""
    LEVEL = "age min max latency open high low close"
    COUNT = """count cnt qty quantity units items passengers clicks views visits impressions orders bytes cents seats
        anzahl menge points"""
    SIZE = """distance weight duration length width depth volume km miles mi kg g m mm cm kwh ms sec secs seconds
        minutes hours days elapsed precipitation"""
    PRICE = "price balance preis prix precio cena msrp"
    MONEY = """amount amt fare total subtotal cost costs revenue tip tips tax vat fee fees toll tolls surcharge charge
        discount refund salary wage income profit sales spend paid payment payout stake bill budget gross net
        usd eur gbp chf czk jpy betrag umsatz summe kosten gebuhr trinkgeld montant importe castka"""
    TIME = """time timestamp ts date datetime dt at epoch created updated modified when t datum zeit zeitpunkt fecha
        started ended"""
    PROSE = "comment comments note notes description message text body email url title address"


_MEANINGS = {word: meaning for meaning in Meaning for word in meaning.value.split()}
_MONEY = (Meaning.MONEY, Meaning.PRICE)


def snake_case(text: str) -> str:
    """Return `text` as lower-case words between underscores. Latin letters lose their accents, and others stay.

    >>> [snake_case(each) for each in ("PULocationID", "Größe (m²)", "tip %", "Город")]
    ['pu_location_id', 'grosse_m2', 'tip_pct', 'город']
    """
    text = re.sub(r"(?<=[A-Za-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text))
    text = re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z]|ID\b)|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])", " ", text)
    text = unicodedata.normalize("NFC", text).casefold().translate(_LETTERS)
    return "_".join(re.findall(r"[^\W_]+", text)).encode()[:_LONGEST_BYTES].decode(errors="ignore").rstrip("_")


def identifier(text: str, prefix: str) -> str:
    """Return a name for `text` that SQL takes for a name. `prefix` goes before one that cannot stand alone."""
    name = snake_case(text)
    if not name[:1].isalpha() or name.startswith(OWN_PREFIX):
        return f"{prefix}_{name}".rstrip("_")
    return f"{name}_" if name in _RESERVED.split() else name


def table_name(path: Path) -> str:
    """Return the name of the table for a file.

    >>> table_name(Path("exports/2026 Taxi-Rides.csv.gz"))
    'data_2026_taxi_rides'
    """
    return identifier(re.sub(_SUFFIXES, "", path.name), "data")


def fresh(name: str, taken: set[str]) -> str:
    """Return `name`, with a number if it is in `taken` apart from underscores, and add the result to that."""
    found, number = name, 1
    while found.replace("_", "") in taken:
        number += 1
        found = f"{name.rstrip('_')}_{number}"
    taken.add(found.replace("_", ""))
    return found


def in_sql(name: str) -> str:
    return name if name.isascii() else quote(name)


def meaning_of(path: Sequence[str]) -> Meaning | None:
    """Return what a field's name says of it. The last word that says anything decides.

    >>> [meaning_of([each]).name for each in ("tax_rate", "fare_id", "number_of_stops", "price_eur", "cost_per_km")]
    ['RATIO', 'ID', 'COUNT', 'PRICE', 'PRICE']
    """
    words = [re.sub(r"(?<=\D)\d+$", "", word) for word in snake_case(path[-1]).split("_")]
    if words in (["value"], ["amount"]) and len(path) > 1 and (outer := meaning_of(path[:-1])) in _MONEY:
        return outer
    if words[1:] and (words[0] in ("n", "num") or words[1] == "of") and words[0] in ("n", "num", "no", "number"):
        return Meaning.COUNT
    if "per" in words[1:]:
        return Meaning.PRICE if meaning_of(words[: words.index("per", 1)]) in _MONEY else Meaning.RATIO
    if words[-1] == "value" and {*words} & {"order", "cart", "basket", "transaction", "purchase", "invoice"}:
        return Meaning.MONEY
    if words[1:] and words[0] == "id":
        return Meaning.ID
    found = [_MEANINGS[word] for word in words if word in _MEANINGS]
    if not found:
        return Meaning.ID if re.search(r"(user|order|customer|session|item|product|client)id$", words[-1]) else None
    if found[-1] is Meaning.ID and Meaning.CODE in found:
        return Meaning.CODE
    if found[-1] is Meaning.CODE and Meaning.CATEGORY in found[:-1] and "status" in words:
        return Meaning.CATEGORY
    if found[-1] is Meaning.SIZE and (level := {Meaning.RATIO, Meaning.LEVEL} & {*found}):
        return min(level, key=lambda each: each.name)
    if found[-1] is Meaning.MONEY and {Meaning.PRICE, Meaning.RATIO} & {*found}:
        return Meaning.PRICE
    if words[0] == "total" and words[1:] and found == [Meaning.MONEY]:
        return None
    return found[-1]


def names_a_thing(name: str) -> bool:
    """Tell whether a name ends in a word such as `customer`, so that a whole number in it says which one."""
    return snake_case(name).rpartition("_")[2] in _THINGS.split()


def has_word(name: str, words: str) -> bool:
    return bool({*snake_case(name).split("_")} & {*words.split()})
