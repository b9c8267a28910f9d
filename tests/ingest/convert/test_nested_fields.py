import io
import json

import pyarrow
import pyarrow.parquet
from support import lines, write_project

TRIPS = """CREATE TABLE trips (n UInt8, driver_id UInt128, driver_car_plate String, tip_amount Nullable(Decimal(38, 20)))
ENGINE = MergeTree ORDER BY n"""
LONG = 2**100 + 1
ZEROS = {"driver_id": 1, "driver_car_plate": 1}
EVENTS = [
    # The event, its driver_id and driver_car_plate, and the fields that are ignored.
    ({"driver": {"id": 7}}, (7, ""), []),
    (
        {"DRIVER": {"Id": LONG, "name": "a", "car": {"PLATE": "x/y", "age": 1}}},
        (LONG, "x/y"),
        ["DRIVER.name", "DRIVER.car.age"],
    ),
    ({"driverCar": {"plate": "p"}}, (0, "p"), []),
    ({"driver": {"id": 7}, "driverId": 8}, (8, ""), ["driver"]),
    ({"driver_id": None, "driver": {"id": 7}}, (7, ""), []),
    ({"driver": '{"id": 7}'}, (0, ""), ["driver"]),
    ({"driver": {"id": 3, "car": '{"plate": "p"}'}}, (3, ""), ["driver.car"]),
    ({"driver": [{"id": 7}]}, (0, ""), ["driver"]),
    ({"driver": None}, (0, ""), []),
    ({"driver": {"name": "a"}}, (0, ""), ["driver"]),
]
ALONE = [0, 3, 5, 8]
"""Those that are sent by themselves too, which makes them plain if they can be."""


def test_an_event_gives_the_same_row_alone_and_among_others(deploy):
    house = deploy(TRIPS)
    events = [{"n": n} | event for n, (event, _, _) in enumerate(EVENTS)]
    house.insert("trips", [{"n": 99, "driver": ["flat"]}])
    for event, (_, row, ignored) in [(events[n], EVENTS[n]) for n in ALONE]:
        report = house.insert("trips", [event])
        defaulted = {name: 1 for name, value in zip(ZEROS, row, strict=True) if not value}
        assert (report.ignored, report.defaulted) == (dict.fromkeys(ignored, 1), defaulted), event
    report = house.insert("trips", events)
    assert report.ignored == {"driver": 4, "DRIVER.name": 1, "DRIVER.car.age": 1, "driver.car": 1}
    stored = house.sql("SELECT n, toString(driver_id), driver_car_plate, count() FROM trips WHERE n < 99 GROUP BY ALL")
    assert sorted(stored) == [(n, str(id), plate, 1 + (n in ALONE)) for n, (_, (id, plate), _) in enumerate(EVENTS)]

    house.sql("TRUNCATE TABLE trips")
    file = io.BytesIO()
    drivers = [{"car": {"plate": b'\xff"\x00 12345678901234567'}, "id": 2**62 + 1}, None, {"car": None, "id": 3}]
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3], "Driver": drivers}), file)
    assert house.load("trips", io.BytesIO(file.getvalue())).ignored == {}
    stored = house.sql("SELECT toUInt64(driver_id), hex(driver_car_plate) FROM trips ORDER BY n")
    assert stored.rows == [(2**62 + 1, b'\xff"\x00 12345678901234567'.hex().upper()), (0, ""), (3, "")]


def test_two_paths_for_a_column_and_unknown_keys_are_named(deploy, tmp_path):
    house = deploy(TRIPS, "sources.trips.unknown_fields = 'reject'")
    both = {"driver": {"car": {"plate": "a"}}, "driver_car": {"plate": "b"}}
    events = [both, {"driver": {"id": 1, "name": "a"}}, {"driver": {"id": -1}}, {"n": 1, "driver": None}]
    data = b"\n".join([*lines(events), b'{"n": 2, "tip": {"amount": 0.12345678901234567891}}'])
    assert house.load("trips", io.BytesIO(data)).stored == 2
    assert [each.reason.partition(";")[0] for each in house.dead_letters()] == [
        "two fields match the column driver_car_plate: 'driver.car.plate' and 'driver_car.plate'",
        "a field matches no column: driver.name (unknown_fields is 'reject')",
        "driver_id is not a valid UInt128: '-1'",
    ]
    write_project(tmp_path, TRIPS, "sources.trips.fields = { driver_car_plate = 'driver_car.plate' }")
    assert house.retry_dead_letters().stored == 2
    assert sorted(house.sql("SELECT n, driver_car_plate, ifNull(toString(tip_amount), '') FROM trips")) == [
        (0, "", ""),
        (0, "b", ""),
        (1, "", ""),
        (2, "", "0.12345678901234567891"),
    ]


def test_an_object_fills_its_own_column_too_and_is_left_to_a_default_that_reads_it(deploy):
    house = deploy(
        "CREATE TABLE t (user String, user_id UInt8, user_name String DEFAULT upper(JSONExtractString(user, 'name'))) "
        "ENGINE = MergeTree ORDER BY ()"
    )
    house.insert("t", [{"user": ["flat"]}])
    house.insert("t", [{"user": (user := {"id": 7, "name": "a"})}])
    assert house.sql("SELECT * FROM t WHERE user_id").rows == [(json.dumps(user, separators=(",", ":")), 7, "A")]
