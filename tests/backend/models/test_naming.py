from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.models.catalogue import default_entry, load_catalogue, recommend, starter_entry
from kvchat.backend.models.naming import HubName, choose_file, is_plain_path, parse_hub_name

FILES = [
    "README.md",
    "mmproj-Q4_K_M.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-IQ4_XS.gguf",
    "M-UD-Q3_K_XL.gguf",
    "M.q4_k_m.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a/b-1.5", HubName("a/b-1.5")),
        ("a/b:Q8_0", HubName("a/b", "Q8_0")),
        ("hf.co/a/b:Q8_0", HubName("a/b", "Q8_0")),
        ("a/b/x/m.gguf", HubName("a/b", file="x/m.gguf")),
        ("https://huggingface.co/a/b/tree/main", HubName("a/b")),
        (
            "https://huggingface.co/a/b/resolve/main/m.gguf?download=true",
            HubName("a/b", file="m.gguf"),
        ),
        ("models/m.gguf", None),
        ("/a/b", None),
        ("./a/b", None),
        ("a/b/../../m.gguf", None),
        ("C:\\models\\m.gguf", None),
        ("word", None),
    ],
)
def test_hub_names(text, name):
    assert parse_hub_name(text) == name


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        (None, "M.q4_k_m.gguf"),
        ("Q4_K_M", "M.q4_k_m.gguf"),
        ("q2_k", "M-Q2_K.gguf"),
        ("Q3_K_XL", "M-UD-Q3_K_XL.gguf"),
        ("UD-Q3_K_XL", "M-UD-Q3_K_XL.gguf"),
        ("BF16", "BF16/M-BF16-00001-of-00002.gguf"),
        ("F16", None),
        ("Q4_K", None),
    ],
)
def test_a_quant_picks_its_own_file(quant, file):
    assert choose_file(HubName("a/b", quant), FILES) == file


def test_with_no_usual_quant_the_nearest_to_four_bits_is_taken():
    assert choose_file(HubName("a/b"), set(FILES) - {"M.q4_k_m.gguf"}) == "M-IQ4_XS.gguf"


@given(st.lists(st.sampled_from(["a", "..", ".", "/", "\\", "C:", " "])).map("".join))
def test_a_plain_path_stays_in_its_folder(file):
    for kind in (PurePosixPath, PureWindowsPath):
        assert not is_plain_path(file) or not (kind(file).anchor or ".." in kind(file).parts)


def test_the_catalogue_names_the_default_and_the_starter():
    assert str(default_entry().hub_name) == "unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q4_K_M.gguf"
    assert starter_entry().repository == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert all(parse_hub_name(str(each.hub_name)) == each.hub_name for each in load_catalogue())


@pytest.mark.parametrize(
    ("gibibytes", "name"),
    [
        (0, "smollm2-135m"),
        (3, "qwen3.5-2b"),
        (6, "qwen3.5-4b"),
        (7.9, "qwen3.5-9b"),
        (16, "gemma-4-12b"),
        (20, "qwen3.8-27b-ud"),
        (23.9, "qwen3.8-27b"),
    ],
)
def test_the_best_that_fits_is_recommended(gibibytes, name):
    assert recommend(int(gibibytes * 2**30)).name == name
