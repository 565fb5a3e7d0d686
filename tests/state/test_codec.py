import contextlib
import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from runmgr import CheckpointError
from runmgr.objects.encoder import Decoder, Encoder
from runmgr.store import files
from runmgr.tensors import tensorfile, tensorread

Point = namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "WARM COLD", module=__name__)


@dataclass(frozen=True)
class Box:
    content: object


def round_trip(value):
    encoder = Encoder()
    document = encoder.document(encoder.encode(value, "x"))
    path = Path("file.safetensors")
    path.unlink(missing_ok=True)
    path.write_bytes(b"".join(tensorfile.stream(document.tensors, document.metadata())))
    metadata, tensors, digest = tensorread.read(path)
    assert digest == files.digest_of(path)
    assert safetensors.torch.load_file(path).keys() == tensors.keys()
    return Decoder(tensors).decode(json.loads(metadata["state"], parse_constant=pytest.fail))


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout)
        assert tensorfile.as_bytes(a.to_dense()) == tensorfile.as_bytes(b.to_dense())
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        for ours, theirs in zip(a, b, strict=True):
            assert_same(ours, theirs)
    else:
        assert a == b if isinstance(a, set | frozenset) else repr(a) == repr(b)


ODD = [
    {1: "a", (2, 3): None, "$": "tensor"},
    {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    Counter({3: 2}),
    OrderedDict(b=1),
    defaultdict(list, a=[1]),
    deque([1], maxlen=3),
    {1, "a"},
    [
        float("inf"),
        -float("inf"),
        float("nan"),
        -0.0,
        2**80,
        1j,
        b"\0",
        bytearray(b"a"),
        range(1, 9, 2),
    ],
    [
        np.float32(1.5),
        np.float64(2),
        np.bool_(True),
        np.str_("é"),
        np.array(["a", "bc"]),
        np.array(3),
        np.zeros((0, 2)),
    ],
    np.arange(6).reshape(2, 3).T,
    [
        torch.float16,
        torch.device("cpu"),
        torch.Size([2]),
        Path("a/b"),
        Point(1, (2,)),
        Phase.COLD,
        Box([1]),
    ],
    [
        torch.arange(12.0).view(3, 4).t()[::2],
        torch.ones(1).expand(3),
        torch.arange(4)[::2][:1],
        torch.tensor(1),
        torch.ones(0, 3),
    ],
    [
        torch.randn(3).to(dtype)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128)
    ],
    torch.randn(2, dtype=torch.complex64).conj(),
    torch.eye(3).to_sparse(),
    torch.randn(3_000_001),
]


@pytest.mark.parametrize("value", ODD, ids=range(len(ODD)))
def test_odd_state_keeps_its_types(value):
    assert_same(round_trip(value), value)


keys = st.text(max_size=3) | st.integers() | st.tuples(st.integers(), st.booleans()) | st.just("$")
arrays = numpy_strategies.arrays(
    st.sampled_from(["f4", ">f8", "i1", "u8", "?"]),
    numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
)
tensors = numpy_strategies.arrays(
    st.sampled_from(["f2", "f8", "i4", "?"]), numpy_strategies.array_shapes(min_dims=0, max_side=3)
).map(torch.from_numpy)
leaves = (
    st.none()
    | st.floats()
    | st.binary(max_size=4)
    | st.sets(st.integers(), max_size=3)
    | keys
    | arrays
    | tensors
)


@settings(max_examples=200)
@given(
    st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner)
            | st.dictionaries(keys, inner, max_size=3)
        ),
    )
)
def test_any_nesting_round_trips(value):
    assert_same(round_trip(value), value)


def test_tied_tensors_come_back_as_one_and_channels_last_keeps_its_layout():
    weight = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    a, b, part = round_trip([weight, weight.detach(), weight[0]])
    assert a is b
    assert a.stride() == weight.stride()
    assert torch.equal(a, weight)
    assert torch.equal(part, weight[0])


@pytest.mark.parametrize(
    "value", [lambda: 0, np.array([None]), torch.ones(1, device="meta"), object()]
)
def test_what_cannot_be_stored_is_named_by_its_key(value):
    with pytest.raises(CheckpointError, match="Cannot store x/a/0"):
        round_trip({"a": [value]})


WORDS = [
    "tensor",
    "shards",
    "array",
    "numpy",
    "dict",
    "defaultdict",
    "deque",
    "range",
    "sparse",
    "enum",
    "dataclass",
    "namedtuple",
    "bytes",
    "float",
    "device",
    "size",
    "t",
    "|O",
    "<f4",
    "torch.float32",
    "os:system",
    "subprocess:Popen",
]
FIELDS = [
    "name",
    "items",
    "keys",
    "values",
    "dtype",
    "shape",
    "order",
    "text",
    "class",
    "fields",
    "value",
    "base64",
    "maxlen",
    "factory",
    "coalesced",
]
words = st.sampled_from(WORDS)
nodes = st.recursive(
    words | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.fixed_dictionaries({"$": words}, optional=dict.fromkeys(FIELDS, inner))
    ),
    max_leaves=20,
)


@settings(max_examples=400)
@given(nodes)
def test_any_tagged_json_gives_a_value_or_a_checkpoint_error(tree):
    with contextlib.suppress(CheckpointError):
        assert type(Decoder({"t": torch.ones(2, 2)}).decode(tree)).__module__ not in (
            "os",
            "subprocess",
        )


@settings(max_examples=300)
@given(st.integers(0, 250), st.binary(min_size=1, max_size=3))
def test_a_mangled_tensor_file_is_refused_or_has_another_hash(at, junk):
    data = b"".join(tensorfile.stream({"a": torch.ones(2, 3), "b": torch.arange(3)}, {}))
    Path("sound").write_bytes(data)
    Path("mangled").write_bytes(mangled := data[:at] + junk + data[at + len(junk) :])
    with contextlib.suppress(ValueError):
        assert (tensorread.read(Path("mangled")).digest == files.digest_of(Path("sound"))) == (
            mangled == data
        )
