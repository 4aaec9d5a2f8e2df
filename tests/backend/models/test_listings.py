"""Choosing files from repositories that are laid out as their publishers lay them out."""

import pytest

from kvchat.backend.errors import ModelError
from kvchat.backend.events import ignore
from kvchat.backend.models.catalogue import defaults_for, find_entry, load_catalogue
from kvchat.backend.models.companions import MTP_HEAD, PROJECTOR, named_for
from kvchat.backend.models.naming import HubName, choose_file, nearest_file
from kvchat.backend.models.removal import remove_model
from kvchat.backend.models.resolve import local_model, resolve_model


def unsloth(model):
    quants = "IQ4_XS MXFP4_MOE NVFP4 Q4_0 Q4_K_M Q8_0 UD-IQ2_XXS UD-IQ3_XXS UD-Q4_K_XL UD-TQ1_0"
    return [
        *(f"{model}-{quant}.gguf" for quant in quants.split()),
        *(f"BF16/{model}-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
        *(f"mmproj-{quant}.gguf" for quant in ("BF16", "F16", "F32")),
        *(f"MTP/mtp-{model}-{quant}.gguf" for quant in ("BF16", "Q4_0")),
        *("README.md", "imatrix_unsloth.gguf", "imatrix_unsloth.gguf_file"),
    ]


def ggml_org(model):
    models = [f"{model}-{quant}.gguf" for quant in ("BF16", "Q4_0", "Q4_K_M", "Q8_0")]
    drafters = (f"{kind}-{model}-Q4_0.gguf" for kind in ("dflash", "dspark", "eagle3", "mtp"))
    return [*drafters, *models, f"mmproj-{model}-BF16.gguf", f"mmproj-{model}-Q8_0.gguf"]


def bartowski(model):
    model = f"Maker_{model}"
    return [
        *(f"{model}-{quant}.gguf" for quant in ("IQ2_XXS", "Q4_0", "Q4_K_L", "Q4_K_M", "imatrix")),
        *(f"{model}-Q8_0/{model}-Q8_0-0000{part}-of-00003.gguf" for part in (3, 1, 2)),
        *(f"mmproj-{model}-{quant}.gguf" for quant in ("bf16", "f16")),
    ]


@pytest.mark.parametrize(
    ("layout", "quant", "model", "projector", "head"),
    [
        (unsloth, None, "M-9B-Q4_K_M.gguf", "mmproj-F16.gguf", "MTP/mtp-M-9B-Q4_0.gguf"),
        (unsloth, "IQ2_XXS", "M-9B-UD-IQ2_XXS.gguf", "mmproj-F16.gguf", "MTP/mtp-M-9B-Q4_0.gguf"),
        (
            unsloth,
            "BF16",
            "BF16/M-9B-BF16-00001-of-00002.gguf",
            "mmproj-F16.gguf",
            "MTP/mtp-M-9B-Q4_0.gguf",
        ),
        (ggml_org, "Q4_0", "M-9B-Q4_0.gguf", "mmproj-M-9B-Q8_0.gguf", "mtp-M-9B-Q4_0.gguf"),
        (bartowski, None, "Maker_M-9B-Q4_K_M.gguf", "mmproj-Maker_M-9B-f16.gguf", None),
        (
            bartowski,
            "Q8_0",
            "Maker_M-9B-Q8_0/Maker_M-9B-Q8_0-00001-of-00003.gguf",
            "mmproj-Maker_M-9B-f16.gguf",
            None,
        ),
    ],
)
def test_a_name_gets_its_model_projector_and_head(layout, quant, model, projector, head):
    files = layout("M-9B")
    assert choose_file(HubName("a/b", quant), files) == model
    assert named_for(model, files, PROJECTOR)[0] == projector
    assert next(iter(named_for(model, files, MTP_HEAD)), None) == head


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle3", "mtp"])
def test_a_drafter_is_never_taken_for_the_model(kind):
    assert choose_file(HubName("a/b", "Q4_0"), [f"{kind}-M-Q4_0.gguf", "M-Q8_0.gguf"]) is None


@pytest.mark.parametrize(
    ("gone", "others", "nearest"),
    [
        ("Q4_K_M", "Q8_0 UD-Q4_K_M UD-Q4_K_XL", "UD-Q4_K_M"),
        ("Q4_K_M", "BF16 Q2_K Q4_0 Q8_0", "Q4_0"),
        ("Q4_0", "BF16 Q6_K Q8_0", "Q6_K"),
        ("MXFP4", "Q4_K_M mxfp4", "mxfp4"),
    ],
)
def test_the_nearest_quantisation(gone, others, nearest):
    files = [f"Other-{gone}.gguf", *(f"M-{quant}.gguf" for quant in others.split())]
    assert nearest_file(f"M-{gone}.gguf", files) == f"M-{nearest}.gguf"


def test_an_entry_whose_file_has_gone_gets_the_nearest_and_keeps_it(home, hub):
    entry, events = find_entry("qwen3.5-2b"), []
    files = [file for file in unsloth("Qwen3.5-2B") if file != entry.file]
    hub.add(entry.repository, {file: b"GGUF" + file.encode() for file in files})
    resolve_model(home, f"{entry.repository}:Q8_0", ignore)
    assert local_model(home, entry.name) is None
    with pytest.raises(ModelError, match="has no"):
        resolve_model(home, str(entry.hub_name), ignore)
    path = resolve_model(home, entry.name, events.append)
    assert path.name == "Qwen3.5-2B-UD-Q4_K_XL.gguf" and path.with_name("mmproj-F16.gguf").exists()
    assert any("no longer has" in event.text for event in events)
    hub.requests.clear()
    assert resolve_model(home, entry.name, ignore) == path and not hub.requests
    remove_model(home, entry.name, ignore)
    assert not path.exists() and local_model(home, f"{entry.repository}:Q8_0")


def test_each_entry_runs_with_its_own_samplers():
    for entry in load_catalogue():
        defaults = defaults_for(entry.file.removesuffix(".gguf"), [])
        assert defaults.samplers == entry.defaults.get("samplers", {})
    assert defaults_for("google_gemma-4-26B-A4B-it-MXFP4_MOE", []).samplers["top_k"] == 64
