"""Every field comes back from JSON as the same bytes."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.protocol.properties import header_from_python
from leveret.protocol.tables import MAX_DEPTH, array_field, sized, table_field, text_field
from leveret.protocol.typed_json import (
    field_from_json,
    field_to_json,
    properties_from_json,
    properties_to_json,
)

FORMS = [
    (b"t\x01", True, None),
    (b"V", None, None),
    (b"l" + struct.pack(">q", -(2**63)), -(2**63), None),
    (text_field("é"), "é", None),
    (b"b\xff", -1, "byte"),
    (b"B\xff", 255, "unsignedbyte"),
    (b"s\xff\xfe", -2, "short"),
    (b"u\xff\xfe", 65534, "unsignedshort"),
    (b"I\xff\xff\xff\xff", -1, "signedint"),
    (b"i\xff\xff\xff\xff", 2**32 - 1, "unsignedint"),
    (b"L" + struct.pack(">q", 7), 7, "longlong"),
    (b"T" + struct.pack(">Q", 1_700_000_000), 1_700_000_000, "timestamp"),
    (b"f" + struct.pack(">f", 0.5), 0.5, "float"),
    (b"d" + struct.pack(">d", 1), 1, "double"),
    (b"d" + struct.pack(">d", float("inf")), "f/AAAAAAAAA=", "double:base64"),
    (b"D\x02" + struct.pack(">i", -1250), -12.5, "decimal:2"),
    (b"x" + sized(b"ab"), "ab", "binary"),
    (b"x" + sized(b"\xff"), "/w==", "binary:base64"),
    (b"S" + sized(b"\xff"), "/w==", "longstr:base64"),
    (array_field([b"V", b"b\x01"]), [None, 1], [None, "byte"]),
    (table_field({"a": b"V", "b": b"b\x01"}), {"a": None, "b": 1}, {"b": "byte"}),
    (table_field({"a": array_field([])}), {"a": []}, None),
]
FIELDS = [field for field, _, _ in FORMS]

WIDTHS = dict(zip("VtbBsuIifDlLdT", (0, 1, 1, 1, 2, 2, 4, 4, 4, 5, 8, 8, 8, 8), strict=True))
scalars = st.one_of(
    *(st.binary(min_size=n, max_size=n).map(tag.encode().__add__) for tag, n in WIDTHS.items()),
    *(st.binary().map(sized).map(tag.__add__) for tag in (b"S", b"x")),
    st.floats().map(lambda number: b"d" + struct.pack(">d", number)),
)
names = st.binary(max_size=3).map(lambda name: name.decode(errors="surrogateescape"))
fields = st.recursive(
    scalars,
    lambda inner: st.lists(inner).map(array_field) | st.dictionaries(names, inner).map(table_field),
)


def through_text(pair):
    return json.loads(json.dumps(pair, allow_nan=False))


@pytest.mark.parametrize(("field", "value", "types"), FORMS)
def test_the_form_of_each_type(field, value, types):
    assert field_to_json(field) == (value, types)
    assert field_from_json(value, types) == field


@given(fields)
def test_any_field_comes_back(field):
    assert field_from_json(*through_text(field_to_json(field))) == field


@given(st.integers(0, 255), st.integers(-(2**31), 2**31 - 1))
def test_any_decimal_comes_back(places, digits):
    field = b"D" + struct.pack(">Bi", places, digits)
    assert field_from_json(*through_text(field_to_json(field))) == field


@pytest.mark.parametrize("innermost", [b"V", b"b\x01"])
def test_as_deep_as_a_table_may_be_and_no_deeper(innermost):
    field = innermost
    for _ in range(MAX_DEPTH):
        field = table_field({"a": field})
    assert field_from_json(*field_to_json(field)) == field
    with pytest.raises(ValueError, match="nested"):
        field_from_json(*field_to_json(table_field({"a": field})))


def test_a_value_can_be_added_or_removed_without_touching_the_types():
    assert field_from_json({"new": None}, {"gone": "byte"}) == table_field({"new": b"V"})
    assert field_from_json([1, None], ["byte"]) == array_field([b"b\x01", b"V"])


@pytest.mark.parametrize(
    ("value", "types"),
    [
        *((300, "byte"), (1.5, "short"), (True, "long"), ("1", "timestamp"), (1e300, "float")),
        *((1.25, "decimal:1"), (1, "decimal:999999999"), (1e12, "decimal:0"), ("1", "decimal:0")),
        *(("AA==", "double:base64"), ("?", "binary:base64"), (1, "binary"), (1, "binary:base64")),
        *((1, "colour"), (1, {}), ([1], {"a": "byte"}), ({}, "byte"), (1, 1), (1, "bool")),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(value, types):
    with pytest.raises(ValueError, match="does not fit"):
        field_from_json(value, types)


def test_a_property_that_is_not_text():
    header = header_from_python(3, {"headers": {}, "message_id": "\udcff", "type": "é"})
    values, types = properties_to_json(header)
    assert values == {"headers": {}, "message_id": "/w==", "type": "é"}
    assert types == {"message_id": "base64"}
    assert properties_from_json(3, values, types) == header
    with pytest.raises(ValueError, match="does not fit the property 'type'"):
        properties_from_json(3, values, {"type": "byte"})


@pytest.mark.parametrize("tag, number", [("d", "NaN"), ("f", "Infinity"), ("d", "-Infinity")])
def test_the_readable_form_names_what_is_not_finite(tag, number):
    field = tag.encode() + struct.pack(f">{tag}", float(number))
    value, types = through_text(field_to_json(field, readable=True))
    assert (value, field_from_json(value, types)) == (number, field)
