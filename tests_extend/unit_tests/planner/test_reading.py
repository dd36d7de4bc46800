import random

import numpy as np
import pytest
import torch
from mega_adapt.planner import splits
from mega_adapt.planner.reading import read_auto, read_noop_layers, read_split

SPLIT = [[0, 1], [1, 1], [1, 1], [3, 0]]


@pytest.mark.parametrize(
    "typed",
    [
        "[[0,1],[1,1],[1,1],[3,0]]",
        " [[0, 1], [1,1] ,\n\t[1,1,],[3,0],] , ",
        "'[[0,1],[1,1]*2,[3,0]]'",
        "[[0,1], [1 * 2] * 2, [3,0]]",
        "((0,1),(1,1)*1*2,(3,0))",
        SPLIT,
        tuple(map(tuple, SPLIT)),
        np.array(SPLIT),
        torch.tensor(SPLIT),
    ],
)
def test_a_split_as_people_type_it(typed):
    split = read_split(typed)
    assert split == SPLIT
    assert {type(count) for row in split for count in row} == {int}
    assert split[1] is not split[2]


@pytest.mark.parametrize("typed", ["[7,8,8,0]", "7, 8*2, 0,", "7 8 8 0", [7, 8, 8, 0]])
def test_a_flat_list_is_one_chunk(typed):
    assert read_split(typed) == [[7], [8], [8], [0]]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("[[1,-1],[4,4]]", "'-1' is not a whole number"),
        ([[1, -1]], "-1 is not a whole number"),
        ("[1.5,6.5]", "'1.5' is not a whole number"),
        ([1.5, 6.5], "1.5 is not a whole number"),
        ([True, 7], "True is not a whole number"),
        ("[4,4] 2", "follows the closing bracket"),
        ("[[1,1]]*4", "follows the closing bracket"),
        ("[4]+[4]", "follows the closing bracket"),
        ("[[4],[4]", "] is missing"),
        ("[4,,4]", "a number is missing"),
        ("4,4]", "surplus"),
        ("[4*]", "not a whole number"),
        ("[4*0]", "1 or more"),
        ("[[4],4]", "mixes numbers and rows"),
        ("[" * 10_000, "two deep"),
        ([[[4]]], "not a whole number"),
        ("[1*999999999999]", "limit of 4096"),
        ("[[1*4096]*4096]", "limit of 4096"),
        ("[[]*4096*4096*4096]", "limit of 4096"),
        ("1," * 40_000, "limit of 65536 characters"),
        (range(10**12), "limit of 4096"),
        ("__import__('os').getcwd()", "not a whole number"),
        ({3, 5}, "not a list"),
        (8, "not a list"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unreadable_split_names_the_cause(typed, cause):
    with pytest.raises(ValueError, match=cause) as error:
        read_split(typed)
    assert len(str(error.value)) < 400


def test_any_text_is_a_split_or_a_value_error():
    draw, read = random.Random(0), 0
    for _ in range(3000):
        text = "".join(draw.choices("[[]],,* 0123-.(a²", k=draw.randint(0, 9)))
        try:
            split = read_split(text)
        except ValueError:
            continue
        read += 1
        assert all(type(count) is int and count >= 0 for row in split for count in row)
    assert read > 100


def test_random_splits_survive_writing_and_number_each_layer_once():
    draw = random.Random(1)
    for _ in range(200):
        ranks, chunks = draw.randint(1, 6), draw.randint(1, 4)
        split = [[draw.randint(0, 12) for _ in range(chunks)] for _ in range(ranks)]
        assert read_split(splits.written(split)) == split
        first = splits.offsets(split)
        numbered = [
            first[rank][chunk] + index
            for chunk in range(chunks)
            for rank in range(ranks)
            for index in range(split[rank][chunk])
        ]
        assert numbered == list(range(sum(map(sum, split))))


@pytest.mark.parametrize(
    "typed",
    ["0,7", " 7 , 0, ", "0 7", "[0, 7]", "0,7,7", [0, 7], {7, 0}, range(0, 8, 7), ["0", "7"]],
)
def test_noop_layers_as_people_type_them(typed):
    assert read_noop_layers(typed, 8) == {0, 7}


def test_noop_layers_may_be_one_or_none():
    assert read_noop_layers("'{0, 7,}'") == {0, 7}
    assert read_noop_layers(0) == read_noop_layers("0") == read_noop_layers(np.int64(0)) == {0}
    assert read_noop_layers(None) == read_noop_layers(" ") == read_noop_layers([]) == set()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [("0,8", "layer 8, but the 8 layers are 0 to 7"), ("-1", "counting from 0"), ([0.5], "0.5")],
)
def test_bad_noop_layers_name_the_cause(typed, cause):
    with pytest.raises(ValueError, match=cause):
        read_noop_layers(typed, 8)


def test_auto_as_people_type_it():
    assert read_auto(" Auto, ") == read_auto("'AUTO'") == {}
    assert read_auto("auto, vocab_size = 5 seq_length=7,") == {"vocab_size": 5, "seq_length": 7}
    assert read_auto("[4,4]") is read_auto([4, 4]) is None
    with pytest.raises(ValueError, match="auto takes vocab_size=N"):
        read_auto("auto, vocab=5")
