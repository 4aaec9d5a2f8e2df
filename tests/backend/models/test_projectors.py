import json

import pytest

from kvchat.backend.errors import ModelError
from kvchat.backend.events import ignore
from kvchat.backend.models.companions import PROJECTOR, named_for
from kvchat.backend.models.library import list_downloads, models_folder
from kvchat.backend.models.projectors import check_projector, projectors_beside
from kvchat.backend.models.removal import remove_model
from kvchat.backend.models.resolve import resolve_model
from tests.support.models import tiny_model
from tests.support.vision import tiny_projector


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "Seer-4B-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-F16.gguf", "Other-Q4_K_M.gguf"], None),
        (["mmproj-Seer-4B-f16.gguf", "Other.gguf"], "mmproj-Seer-4B-f16.gguf"),
        (["seer_4b.mmproj-Q8_0.gguf", "mmproj-F16.gguf"], "seer_4b.mmproj-Q8_0.gguf"),
        (["mmproj-Seer-12B-f16.gguf"], None),
    ],
)
def test_a_projector_is_taken_only_if_it_is_named_for_the_model(others, expected):
    model = "Seer-4B-UD-Q4_K_XL.gguf"
    assert next(iter(named_for(model, [model, *others], PROJECTOR)), None) == expected


def test_ollamas_projector_is_found(tmp_path):
    kinds = ("model", "projector")
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"s:{k}"} for k in kinds]
    manifest = tmp_path / "manifests/registry/library/seer/latest"
    for path in (manifest, *(tmp_path / f"blobs/s-{kind}" for kind in kinds)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"layers": layers}))
    assert projectors_beside(tmp_path / "blobs/s-model") == [tmp_path / "blobs/s-projector"]


def test_one_that_would_stop_the_engine_is_refused(tmp_path):
    model = tiny_model("dense")
    check_projector(tiny_projector("dense"), model)
    wrong = {"width 96": tiny_projector("dense", width=96), "not an image projector": model}
    for problem, path in (wrong | {"does not exist": tmp_path / "none"}).items():
        with pytest.raises(ModelError, match=problem):
            check_projector(path, model)


def test_it_is_downloaded_with_a_model_and_removed_with_the_last(home, hub):
    names = ("Seer-Q4_K_M.gguf", "Q8_0/Seer-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf")
    hub.add("lab/Seer-GGUF", {name: b"GGUF" + name.encode() for name in names})
    small, large = (resolve_model(home, f"lab/Seer-GGUF:{q}", ignore) for q in ("Q4_K_M", "Q8_0"))
    assert projectors_beside(small) == projectors_beside(large) == [small.with_name(names[2])]
    assert len(list_downloads(home)) == 2 and len(hub.transfers) == 3
    remove_model(home, str(small), ignore)
    assert projectors_beside(large)
    remove_model(home, str(large), ignore)
    assert not (models_folder(home) / "lab").exists()
