import shutil
import threading

import pytest

from kvchat.backend.errors import Cancelled, EngineError
from kvchat.backend.events import Status
from kvchat.backend.gpu import detect, install
from kvchat.sessions.settings.config import Config, ModelSettings
from kvchat.sessions.workspace import Workspace
from kvchat.tui.screens.models import ModelsScreen
from tests.support.models import tiny_model
from tests.support.screens import OPEN, showing


@pytest.fixture(autouse=True)
def gpus(monkeypatch, tmp_path):
    """A machine with no models on it, and the GPUs that a test adds to this list."""
    for name in ("HOME", "USERPROFILE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    found = []
    for module in (detect, install):
        monkeypatch.setattr(module, "detect_gpus", lambda: found)
    return found


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "my models" / "tiny [bold].gguf"
    path.parent.mkdir()
    return shutil.copy(tiny_model("dense"), path)


@pytest.fixture
def installer(monkeypatch, gpus):
    """A 12 GB card, and an install that stays half done until it is told how to end."""
    gpus.append(detect.Gpu("NVIDIA", "GeForce RTX 3060", 12 * 2**30))
    # With more RAM beside the card, a mixture of experts would be recommended.
    monkeypatch.setattr(detect, "_spare_ram", lambda: 4 * 2**30)

    class Installer:
        go_on, cancelled, error = threading.Event(), threading.Event(), None

        def __call__(self, home, report):
            try:
                while not self.go_on.wait(0.01):
                    report(Status("installing llama.cpp", 100_000_000, 200_000_000))
            except Cancelled:
                self.cancelled.set()
                raise
            if self.error:
                raise self.error

    monkeypatch.setattr(install, "install_engine", Installer())
    return install.install_engine


async def chosen(shown):
    await shown.until(lambda: shown.result is not OPEN)
    return shown.result


async def test_on_a_bare_machine_enter_at_once_leaves_the_choice_to_kvchat(workspace):
    async with showing(ModelsScreen, workspace, True, None) as shown:
        assert "Welcome" in shown.text
        await shown.press("enter")
        assert await chosen(shown) is None


async def test_an_interrupt_on_the_first_run_quits_rather_than_starting_a_download(workspace):
    async with showing(ModelsScreen, workspace, True, None) as shown:
        await shown.pilot.press("ctrl+c")
    assert (shown.result, shown.app.return_code) == (OPEN, 0)


async def test_later_the_default_is_a_choice_like_any_other(workspace):
    async with showing(ModelsScreen, workspace, False, None) as shown:
        await shown.until("To download")
        await shown.press(*"3.5-2b", "enter")
        assert await chosen(shown) == "qwen3.5-2b"


async def test_a_model_on_the_disk_comes_first(home, model):
    with Workspace(home, Config(models=ModelSettings((str(model.parent),)))) as workspace:
        async with showing(ModelsScreen, workspace, True, None) as shown:
            await shown.until("On this computer")
            await shown.press("up", "home")
            assert "tiny [bold]" in shown.selected
            await shown.press("enter")
            assert await chosen(shown) == str(model)


async def test_the_model_in_use_is_listed_wherever_it_lies(workspace, model):
    async with showing(ModelsScreen, workspace, False, str(model)) as shown:
        await shown.until("in use")
        assert "tiny [bold]" in shown.selected


async def test_a_relative_path_is_completed_and_made_absolute(workspace, model, monkeypatch):
    monkeypatch.chdir(model.parent.parent)
    async with showing(ModelsScreen, workspace, False, None) as shown:
        await shown.press(*"my", "tab", "tab", "enter")
        assert await chosen(shown) == str(model)


async def test_a_dragged_file_and_a_hub_name(workspace, model):
    for text, name in ((f"'{model}' ", str(model)), ("owner/repo:Q8_0", "owner/repo:Q8_0")):
        async with showing(ModelsScreen, workspace, False, None) as shown:
            await shown.paste(text)
            await shown.press("enter")
            assert await chosen(shown) == name


async def test_what_is_not_a_model_is_refused_in_place(workspace, model):
    model.write_text("not a model")
    refusals = {str(model): "GGUF", "qwen35-4b": "Did you mean", "http://localhost:1": "--url"}
    async with showing(ModelsScreen, workspace, False, None) as shown:
        for text, advice in refusals.items():
            await shown.press("ctrl+u", *text, "enter")
            await shown.until(lambda advice=advice: advice in "".join(shown.lines[-5:]))
            assert shown.result is OPEN


async def start_install(shown):
    await shown.until("recommended")
    assert "GeForce RTX 3060" in shown.lines[0] and "gemma-4-12b" in shown.selected
    assert "recommended" in shown.selected
    await shown.press("enter")
    assert "Use your GPU?" in shown.text
    await shown.press("enter")
    await shown.until("100 MB of 200 MB")


async def test_the_first_run_offers_the_gpu_engine(workspace, installer):
    async with showing(ModelsScreen, workspace, True, None) as shown:
        await start_install(shown)
        installer.go_on.set()
        assert await chosen(shown) == "gemma-4-12b"
        assert len(shown.app.screen_stack) == 1


async def test_a_small_screen_shows_the_row_that_sets_up_the_gpu(workspace, installer):
    async with showing(ModelsScreen, workspace, True, None, size=(80, 24)) as shown:
        await shown.until("recommended")
        await shown.until("Set up your GeForce RTX 3060")


async def test_a_refusal_of_the_gpu_engine_is_remembered(workspace, installer):
    for is_asked in (True, False):
        async with showing(ModelsScreen, workspace, True, None) as shown:
            await shown.until("recommended")
            await shown.press("enter")
            if is_asked:
                await shown.until("Use your GPU?")
                await shown.press("2")
            assert await chosen(shown) == "gemma-4-12b"


async def test_a_failed_install_is_explained_and_does_not_block_the_chat(workspace, installer):
    async with showing(ModelsScreen, workspace, True, None) as shown:
        await start_install(shown)
        installer.error = EngineError("conda-forge cannot be reached.", "Check the network.")
        installer.go_on.set()
        await shown.until("cannot be reached. Check the network.")
        await shown.press("enter")
        assert await chosen(shown) == "gemma-4-12b"


async def test_escape_cancels_the_install(workspace, installer):
    async with showing(ModelsScreen, workspace, True, None) as shown:
        await start_install(shown)
        await shown.press("escape")
        await shown.until(installer.cancelled.is_set)
        await shown.press("enter")
        await shown.press("2")
        assert await chosen(shown) == "gemma-4-12b"
