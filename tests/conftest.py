import contextlib
import gc
import json
import os
import re
import sys
import tomllib

import pytest
import torch
import transformers
from huggingface_hub import constants

from minirl.cli import main
from minirl.utils.errors import UserError
from minirl.utils.phases import watched_by
from minirl.watchdog.progress import progress

pytest.register_assert_rewrite("tests.tiny", "tests.engine.audit", "tests.engine.faults")
from tests import forked_workers, shortcuts, tiny  # noqa: E402
from tests.hub import Hub  # noqa: E402

torch.set_num_threads(1)  # the models are tiny, and tests run side by side
transformers.logging.disable_progress_bar()
LONG = "max_new_tokens = 20"  # as the tiny recipe has it
TESTS_OF_WORKERS = {"functions", "watchdog", "released", "test_rewards.py", "test_secrets.py", "test_code_recipe.py"}


def pytest_configure(config):
    if config.option.markexpr == "gpu" and not torch.cuda.is_available():
        raise pytest.UsageError(f"-m gpu asks for the GPU tests, but torch {torch.__version__} sees no GPU.")
    # A thread that wakes then waits for its turn. Otherwise gloo's takes the core from the one that holds its lock, and
    # spins. Every process that a test starts inherits this.
    with contextlib.suppress(AttributeError, OSError):  # only Linux has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def quick_runs():
    shortcuts.take()


class Unwatched(contextlib.ExitStack):
    """Stands in for `Heartbeat`. The rank still follows its own progress, but starts no watchdog."""

    connecting = staticmethod(contextlib.nullcontext)
    configure = follow = wait_for_other_nodes = staticmethod(lambda *_: None)

    def __enter__(self):
        progress.reset()
        self.callback(progress.reset)
        self.enter_context(watched_by(progress))


@pytest.fixture(autouse=True)
def no_watchdog(request, monkeypatch):
    """Its process costs as much as a tiny run in this one. Jobs under torchrun always have it, and so do GPU tests."""
    if not request.node.get_closest_marker("gpu") and request.path.parent.name not in ("watchdog", "released"):
        monkeypatch.setattr("minirl.watchdog.heartbeat.Heartbeat", lambda *_: Unwatched())


@pytest.fixture(autouse=True)
def fresh_workers(request, monkeypatch):
    """Most tests fork their workers. In these, each is a new interpreter, exactly as a user's is."""
    if {request.path.parent.name, request.path.name} & TESTS_OF_WORKERS or request.node.get_closest_marker("gpu"):
        monkeypatch.setenv(forked_workers.FRESH, "1")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the portable path in fp32, and on the GPU path in bf16."""
    if request.param == "cuda":
        torch.compiler.reset()  # or the many models of one process would reach the limit on recompiling
    return torch.device(request.param)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A stand-in hub that has the tiny model as owner/base, and an empty cache."""
    with Hub({"owner/base": folder}) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("minirl.model.download._silent_hubs", set())
        yield server


@pytest.fixture
def recipe(tmp_path, folder):
    return tiny.write_recipe(tmp_path, folder)


@pytest.fixture
def short_completions(request, recipe):
    """Sampling is most of a tiny run's time on a CPU, and many tests need few tokens."""
    if not request.node.get_closest_marker("gpu"):
        recipe.write_text(recipe.read_text().replace(LONG, "max_new_tokens = 6"))


@pytest.fixture
def train(recipe, monkeypatch):
    """Runs `minirl train` on the tiny recipe in this process, and gives the run folder."""

    def run(*flags, name="run", device="cpu"):
        with monkeypatch.context() as patch:
            if torch.device(device).type == "cpu":
                patch.setattr(torch.cuda, "device_count", lambda: 0)
            main(["train", str(recipe), "--run.dir", str(recipe.parent / name), *map(str, flags)])
        return tiny.Run(recipe.parent / name)

    yield run
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def unbroken_runs():
    return {}


@pytest.fixture
def unbroken(train, recipe, unbroken_runs):
    """The run that a resumed one must equal. Many tests ask for the same."""

    def run(*flags):
        key = LONG in recipe.read_text(), *flags
        if key not in unbroken_runs:
            unbroken_runs[key] = train(*flags, name="unbroken")
        return unbroken_runs[key]

    return run


@pytest.fixture
def edit_json():
    def edit(path, **changes):
        """Change keys of a JSON file. `...` removes one."""
        content = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))

    return edit


@pytest.fixture
def without(monkeypatch):
    """Hides a package. What is done meanwhile has to be refused, with two commands that would each install it."""

    @contextlib.contextmanager
    def without(package):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"pip install {package}, or") as error:
            patch.setitem(sys.modules, package, None)
            yield
        extras = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        [extra] = re.findall(r"pip install '\.\[(\w+)\]'", str(error.value))
        assert package in [requirement.partition(">")[0] for requirement in extras[extra]]

    return without
