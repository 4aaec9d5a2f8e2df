import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvchat.backend.errors import ModelError
from kvchat.backend.gpu import install
from kvchat.backend.models.library import Download
from kvchat.tui.cli import engine_install
from kvchat.tui.cli.main import kvchat
from tests.support.hub import hide_other_models, serve_hub
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hide_other_models(monkeypatch, tmp_path)
    with serve_hub(monkeypatch) as hub:
        hub.add("lab/Tiny", {"Tiny-Q8_0.gguf": tiny_model("dense").read_bytes()})
        yield hub


def run(*arguments):
    result = CliRunner().invoke(kvchat, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed():
    return {model["name"]: model for model in json.loads(run("models", "--json"))}


def test_pull_list_and_remove():
    path = run("models", "pull", "lab/Tiny").strip()
    size = tiny_model("dense").stat().st_size
    assert listed()["lab/Tiny:Q8_0"] == {
        "name": "lab/Tiny:Q8_0",
        "path": path,
        "bytes": size,
        "source": "kvchat",
        "recommended": False,
    }
    assert "lab/Tiny:Q8_0    1.4 MB  kvchat" in run("models")
    assert "freed 1.4 MB" in run("models", "rm", "lab/Tiny:Q8_0")
    assert {model["source"] for model in listed().values()} == {"catalogue"}


def test_one_model_is_recommended():
    assert sum(model["recommended"] for model in listed().values()) == 1
    assert run("models").count("(recommended)") == 1


def test_unfinished_downloads_are_shown(home):
    Download(home, "lab/Tiny", "Tiny-Q8_0.gguf").begin()
    assert "lab/Tiny/Tiny-Q8_0.gguf" in run("models").partition("Unfinished")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such file names.")
def test_a_file_name_cannot_act_on_the_terminal(home, tmp_path):
    (tmp_path / "red\x1b[31m.gguf").write_bytes(b"GGUF")
    home.config.mkdir(parents=True)
    home.config_file.write_text('[models]\nfolders = ["~"]')
    assert "red␛[31m.gguf" in run("models")


def test_pull_refuses_a_file_that_is_no_model(hub):
    hub.add("lab/Odd", {"odd.gguf": b"not a model"})
    with pytest.raises(ModelError, match="not a GGUF"):
        run("models", "pull", "lab/Odd")


def test_with_no_gpu_install_says_why_it_does_nothing(home, monkeypatch):
    monkeypatch.setattr(install, "detect_gpus", list)
    result = CliRunner().invoke(engine_install.install)
    assert result.exit_code == 0 and "nothing to install" in result.stdout
    assert not home.data.exists()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_gets_a_script(shell):
    assert f"_KVCHAT_COMPLETE={shell}_complete" in run("completion", shell)


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="Needs bash.")
def test_bash_completes_a_catalogue_name():
    script = """
        eval "$("$0" completion bash)"
        COMP_WORDS=(kvchat models pull smol) COMP_CWORD=3
        _kvchat_completion "$0"
        echo "${COMPREPLY[@]}"
    """
    program = shutil.which("kvchat", path=sys.prefix + "/bin")
    assert subprocess.check_output(["bash", "-c", script, program], text=True) == "smollm2-135m\n"
