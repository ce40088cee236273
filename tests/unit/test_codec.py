"""Differential tests of the codec against the stock functions of the Salt under test."""

import collections
import datetime
import decimal
import enum
import gc
import inspect
import itertools
import logging
import random
import struct
import subprocess
import sys
import tracemalloc

import msgpack
import pytest
import salt.defaults
import salt.exceptions
import salt.payload
import salt.utils.data
import salt.utils.immutabletypes

from saltext.hotpath import _codec, _native

stock_dumps = inspect.unwrap(salt.payload.dumps)
stock_loads = inspect.unwrap(salt.payload.loads)
dumps = _codec.faster_dumps(salt.payload)
loads = _codec.faster_loads(salt.payload)

LOADS_ARGUMENTS = list(itertools.product([None, "utf-8"], [False, True]))
LENGTHS = [0, 1, 2, 5, 15, 16, 31, 32, 255, 256]
EDGES = [0, 2**5, 2**7, 2**8, 2**15, 2**16, 2**31, 2**32, 2**63, 2**64, 10**30]


class Text(str):
    pass


class Colour(enum.IntEnum):
    RED = 1


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def common_scalar(rng):
    return rng.choice(
        [
            lambda: rng.choice([None, True, False]),
            lambda: rng.choice([1, -1]) * rng.choice(EDGES) + rng.randint(-1, 1),
            lambda: rng.choice([rng.random(), -0.0, 1.0, float("inf"), float("nan")]),
            lambda: "".join(rng.choices("ab", k=rng.choice(LENGTHS))),
            lambda: "".join(rng.choices("a\0é€🧂", k=rng.choice(LENGTHS))),
            lambda: rng.randbytes(rng.choice(LENGTHS)),
            lambda: rng.choice([b"a", b"\xed\xa0\x80", b"\xc0\x80", b"\xf4\x90\x80\x80", "a"]),
            lambda: datetime.datetime(2024, 2, 29, 1, 2, 3, rng.randrange(10**6)),
        ]
    )()


def rare_value(rng):
    return rng.choice(
        [
            "\udc80",
            Text("text"),
            Colour.RED,
            bytearray(b"ab"),
            frozenset([1]),
            decimal.Decimal(1),
            datetime.date(2024, 1, 1),
            datetime.datetime(5, 1, 1),
            datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc),
            salt.defaults.NOT_SET,
            msgpack.ExtType(rng.choice([0, 5, 78, 79]), rng.choice([b"abc", b"\xff"])),
            msgpack.Timestamp(1, 2),
            collections.namedtuple("Pair", "a b")(1, 2),
            salt.utils.immutabletypes.freeze({"a": [1, {2}]}),
            salt.utils.data.CaseInsensitiveDict({"A": 1}),
        ]
    )


def random_value(rng, rare_rate, depth=0):
    if rng.random() < rare_rate:
        return rare_value(rng)
    if depth > 3 or rng.random() < 0.25 * depth + 0.1:
        return common_scalar(rng)
    items = [
        random_value(rng, rare_rate, depth + 1) for _ in range(rng.choice([0, 1, 2, 3, 3, 15, 16]))
    ]
    keys = [common_scalar(rng) if rng.random() > rare_rate else (1, 2) for _ in items]
    kind = rng.choice([list, tuple, set, dict, dict, collections.OrderedDict])
    if kind in (list, tuple, set):
        return kind(keys if kind is set else items)
    mapping = kind(zip(keys, items))
    if keys and kind is collections.OrderedDict:
        mapping.move_to_end(keys[0])
    return mapping


def describe_exactly(obj):
    """Describe `obj` so that a comparison also covers types, order and the bits of floats."""
    if isinstance(obj, dict):
        return type(obj), [
            (describe_exactly(key), describe_exactly(item)) for key, item in obj.items()
        ]
    if isinstance(obj, list):
        return type(obj), [describe_exactly(item) for item in obj]
    return type(obj), struct.pack("d", obj) if isinstance(obj, float) else repr(obj)


def outcome(function, *arguments, **keywords):
    try:
        return describe_exactly(function(*arguments, **keywords))
    except Exception as error:
        return "raised", type(error), str(error)


def assert_loads_as_stock(message):
    for arguments in LOADS_ARGUMENTS:
        assert outcome(loads, message, *arguments) == outcome(stock_loads, message, *arguments)


@pytest.mark.parametrize("rare_rate", [0, 0.03])
def test_random_values_give_stock_bytes_and_objects(rare_rate):
    for seed, use_bin_type in itertools.product(range(300), [False, True]):
        obj = random_value(random.Random(seed), rare_rate)
        ours = outcome(dumps, obj, use_bin_type=use_bin_type)
        assert ours == outcome(stock_dumps, obj, use_bin_type=use_bin_type), seed
        if ours[0] != "raised":
            message = stock_dumps(obj, use_bin_type)
            assert_loads_as_stock(message)
        if not rare_rate:
            assert _native.encode_payload(obj, use_bin_type) == message
            assert _native.decode_payload(message, False, False, None) is not NotImplemented


def test_damaged_messages_match_stock():
    rng = random.Random(1)
    for _ in range(3000):
        message = bytearray(stock_dumps(random_value(rng, 0, depth=2), rng.random() < 0.5)[:300])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(message) + 1)
            message[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        assert_loads_as_stock(bytes(message))


def test_every_marker_matches_stock():
    for marker, tail in itertools.product(range(256), [b"", b"\0", b"\1\1a", bytes(4), bytes(8)]):
        assert_loads_as_stock(bytes([marker]) + tail)


@pytest.mark.parametrize("length", [65535, 65536])
def test_long_values(length):
    for obj in ["a" * length, b"\xff" * length, [0] * length, dict.fromkeys(range(length))]:
        for use_bin_type in (False, True):
            message = dumps(obj, use_bin_type)
            assert message == stock_dumps(obj, use_bin_type)
            assert loads(message) == obj


@pytest.mark.parametrize("depth", [127, 128, 129, 130, 600, 5000])
def test_deep_values_match_stock(depth):
    def result(function, argument):
        try:
            obj, levels = function(argument), 0
        except Exception as error:
            return type(error)
        while isinstance(obj, list):
            obj, levels = obj[0], levels + 1
        return obj, levels

    obj = None
    for _ in range(depth):
        obj = [obj]
    assert result(dumps, obj) == result(stock_dumps, obj)
    message = b"\x91" * depth + b"\xc0"
    assert result(loads, message) == result(stock_loads, message)


def test_a_cycle_becomes_salts_marker():
    cycle = [1]
    cycle.append(cycle)
    assert dumps(cycle) == stock_dumps(cycle)


def test_a_dictionary_that_changes_while_it_is_written_is_left_to_stock():
    def growing():
        class MutatingDict(dict):
            def items(self):
                outer[len(outer)] = 0
                return super().items()

        outer = {"mutating": MutatingDict(), "other": 1}
        return outer

    assert _native.encode_payload(growing(), False) is NotImplemented


def test_a_set_that_changes_while_it_is_written_gives_stock_bytes():
    def growing():
        class MutatingDict(dict):
            def __hash__(self):
                return 0

            def items(self):
                outer.add(3)
                return super().items()

        outer = {MutatingDict(), 1, 2}
        return outer

    assert dumps(growing()) == stock_dumps(growing())


def test_unusual_arguments_match_stock():
    message = stock_dumps({"key": "x" * 20})
    for obj in [bytearray(message), memoryview(message), "text", None, 5]:
        assert outcome(loads, obj) == outcome(stock_loads, obj)
    for arguments, keywords in [
        ((), {"max_size": 5}),
        ((), {"max_size": 0}),
        ((), {"max_size": None}),
        ((None, False, len(message)), {}),
        ((None, False, 5), {}),
        ((None, False, 50), {"max_size": 50}),
        ((), {"encoding": "latin-1", "raw": 1}),
        ((), {"unknown": 1}),
    ]:
        ours = outcome(loads, message, *arguments, **keywords)
        assert ours == outcome(stock_loads, message, *arguments, **keywords)
    for use_bin_type in (None, 0, 1):
        assert outcome(dumps, b"x", use_bin_type) == outcome(stock_dumps, b"x", use_bin_type)


def test_salts_limits_apply():
    for length in (1_000_000, 1_000_001):
        message = stock_dumps([None] * length)
        assert outcome(lambda: len(loads(message))) == outcome(lambda: len(stock_loads(message)))  # noqa: B023


@pytest.mark.parametrize("limit", ["max_str_len", "max_bin_len", "max_array_len", "max_map_len"])
def test_each_limit_is_enforced(limit):
    obj = {"max_str_len": "abc", "max_bin_len": b"abc", "max_array_len": [1, 2, 3]}.get(
        limit, {1: 1, 2: 2, 3: 3}
    )
    message = stock_dumps(obj, True)
    assert _native.decode_payload(message, True, False, {limit: 3}) == obj
    assert _native.decode_payload(message, True, False, {limit: 2}) is NotImplemented


def test_a_claimed_length_allocates_nothing():
    message = (b"\xdd" + (900_000).to_bytes(4, "big")) * 100 + b"\xdb\xff\xff\xff\xff"
    message += bytes(900_000)
    tracemalloc.start()
    try:
        with pytest.raises(salt.exceptions.SaltDeserializationError):
            loads(message)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert gc.isenabled()


@pytest.mark.parametrize(("setting", "is_on"), [(None, False), (["codec"], True)])
def test_a_loader_with_the_setting_turns_the_codec_on(setting, is_on):
    program = f"""
import sys, saltext.hotpath, salt.payload, salt.config, salt.loader
salt.loader.serializers({{**salt.config.DEFAULT_MINION_OPTS, "hotpath": {setting}}})
print(hasattr(salt.payload.loads, "__wrapped__"), "saltext.hotpath._native" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    assert printed.split() == [str(is_on)] * 2
