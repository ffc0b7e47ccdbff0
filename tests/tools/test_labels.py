"""Label files as tools and people write them, and which class each name belongs to."""

import json

import pytest

from litelower.tools.media.labels import parse_labels

NAMES = ["no", "café", "5 stars"]
NUMBERED = list(enumerate(NAMES))
FORMS = {
    "keras index": json.dumps({i: [f"n0{i}", name] for i, name in NUMBERED}),
    "keras class_indices": json.dumps({name: i for i, name in reversed(NUMBERED)}, indent=1),
    "printed class_to_idx": str({name: i for i, name in NUMBERED}),
    "printed list": str(NAMES),
    "pairs": json.dumps(NUMBERED[::-1]),
    "coco": json.dumps(
        {
            "images": [{"id": 9, "file_name": "a.jpg"}],
            "categories": [{"supercategory": "x", "id": i + 1, "name": n} for i, n in NUMBERED],
        }
    ),
    "coco with unused ids": json.dumps([{"id": 7 * i + 1, "name": n} for i, n in NUMBERED[::-1]]),
    "hugging face": json.dumps({"hidden_size": 8, "id2label": dict(NUMBERED[::-1])}, indent=2),
    "yolo by number": "# data\npath: ../x\nnames:\n  0: no\n  1: café\n  2: 5 stars # top\n",
    "yolo list": "train: a/b\nnc: 3\nnames: [no, 'café',\n  5 stars]\n",
    "yolo block": "nc: 3\r\nnames:\r\n- no\r\n- café\r\n- 5 stars\r\n",
    "yaml list": "- no\n- café\n- 5 stars\n",
    "label map": "".join(f"item {{\n  id: {i + 1}\n  name: '{n}'\n}}\n" for i, n in NUMBERED),
    "label map with display names": "# COCO\n"
    + "".join(
        f'item {{ name: "/m/0{i}" id: {i + 1} display_name: "{n}" keypoints {{ id: 0 }} }}\n'
        for i, n in NUMBERED
    ),
    "data frame": ",name\n0,no\n1,café\n2,5 stars\n",
    "columns without numbers": "colour;name\nred;no\nblue;café\n;5 stars\n",
    "numbers called labels": "label,name\n2,5 stars\n0,no\n1,café\n",
    "title above a table": "My classes,,\n,,\nid,name,note\n0,no,\n1,café,x\n\n2,5 stars,\n,,\n",
    "a cell of two lines": 'id,name\n0,no\n1,café\n2,"5\nstars"\n',
    "one line": "no, café, 5 stars\n",
    "one column with its heading": "Class name\nno\ncafé\n5 stars\n",
    "comments": "# classes\n# of 2026\nno\ncafé\n5 stars\n",
    "a background that the model lacks": "???\nno\ncafé\n5 stars\n",
    "numbered background": "0 __background__\n1 no\n2 café\n3 5 stars\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert parse_labels(FORMS[form].encode(), 3) == dict(NUMBERED)


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"],
        ["5 stars", "4 stars", "3 stars", "2 stars", "1 star"],
        ["0 degrees", "90 degrees", "180 degrees", "270 degrees"],
        ["none", "1 finger", "2 fingers"],
        ["1 cent", "2 cents", "5 cents", "1 euro", "2 euros"],
        ["1 euro", "50 cents", "20 pence"],
        ["2 of clubs", "3 of hearts", "4 of spades"],
        ["1:1", "4:3", "16:9"],
        ["0-10", "11-20", "21-30"],
        ["background", "1 way", "2 lanes"],
        ["[PAD]", "[UNK]", "the"],
        ["label, tag", "name tag, badge"],
        ["class", "room"],
    ],
    ids=" ".join,
)
def test_names_that_look_like_something_else(names):
    assert parse_labels("\n".join(names).encode(), len(names)) == dict(enumerate(names))


def test_names_that_are_numbers():
    assert parse_labels(b'{"10": 0, "20": 1}', 2) == {0: "10", 1: "20"}
    assert parse_labels(b'{"1": 0, "2": 1}', 2) == {0: "1", 1: "2"}
    assert parse_labels(b'{"0": "2", "1": "1"}', 2) == {0: "2", 1: "1"}
    assert parse_labels(b"[10, 20]", 2) == {0: "10", 1: "20"}


@pytest.mark.parametrize(
    "content", ["0 ant\n1 bee\n", "0: ant\n1: bee\n", '{"0": "ant", "1": "bee"}', "ant\nbee\n"]
)
def test_one_name_too_few_never_shifts_the_answers(content):
    with pytest.raises(ValueError, match="is the background, give --label-offset 1"):
        parse_labels(content.encode(), 3)
    assert parse_labels(content.encode(), 3, offset=1) == {1: "ant", 2: "bee"}
    assert parse_labels(content.encode(), 3, offset=0) == {0: "ant", 1: "bee"}


def test_numbers_from_one_leave_room_for_a_background():
    assert parse_labels(b"1 ant\n2 bee\n", 3) == {1: "ant", 2: "bee"}
    assert parse_labels(b"1 ant\n2 bee\n4 cat\n", 4) == {0: "ant", 1: "bee", 3: "cat"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0 ant\n1 bee\n1 cat\n2 dog\n", "gives 1 to both 'bee' and 'cat'"),
        ("id,name\n0,ant\nx,bee\n2,cat\n", "column 'id' holds 'x'"),
        ('{"0": "ant", "1": ', "begins like JSON"),
        ('{"model": "vit"}', "not class numbers"),
        ("names: [ant, bee\n", "begins like YAML"),
        ("item { id: 1 name: ant", "begins like a label map"),
        ("[" * 100_000, "begins like JSON"),
        (",,\n", "0 labels"),
        ("id,name\n", "holds no names"),
        ("id,name,note\n0,,a\n1,,b\n2,,c\n", "column 'name' is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_say_why(content, message):
    with pytest.raises(ValueError, match=message):
        parse_labels(content.encode(), 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("names", [["°C", "µm"], ["€", "£"]])
def test_names_of_symbols_keep_their_spelling(names, encoding):
    assert parse_labels("\n".join(names).encode(encoding), 2) == dict(enumerate(names))


@pytest.mark.parametrize(
    "text", ["labels = ['a', 'b']", "# Ours\nNAMES = (\n 'a',\n 'b',\n)", "('a', 'b')", "b=1\na=0"]
)
def test_names_copied_from_a_program(text):
    assert parse_labels(text.encode(), 2) == {0: "a", 1: "b"}
