import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
import torch
from huggingface_hub import constants

import minirl
from minirl.cli import main
from minirl.model import download
from minirl.model.description import DESCRIPTION_FILES
from minirl.model.sources import read_source
from tests import tiny
from tests.hub import Hub
from tests.jobs import wait_until

NAME = "owner/base"


def load(path=NAME):
    return dict(minirl.Model(path, device="cpu").module.named_parameters())


def assert_loads(folder, path=NAME):
    torch.testing.assert_close(load(path), tiny.weights_of(folder), rtol=0, atol=0)


def test_the_quickstart_trains_from_an_empty_cache_and_a_hub_that_cannot_list(folder, tmp_path):
    with Hub({"HuggingFaceTB/SmolLM2-135M-Instruct": folder}) as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, tiny.ROOT / "train.py", "quickstart", "--run.steps=1", "--reward.workers=1"]
        subprocess.run(command, cwd=tmp_path, env=environment | {"OMP_NUM_THREADS": "1"}, check=True)
    assert sorted(hub.downloaded()) == sorted(path.name for path in folder.iterdir())
    assert tiny.load_reference(tmp_path / "runs/quickstart/model").config.hidden_size == 64


@pytest.mark.parametrize("names_missing_files", [True, False])
def test_weights_in_several_files_come_last_and_once(hub, folder, tmp_path, names_missing_files):
    hub.names_missing_files = names_missing_files
    hub.models[NAME] = sharded = shutil.copytree(folder, tmp_path / "sharded")
    (sharded / "model.safetensors").rename(sharded / "consolidated.safetensors")
    tiny.load_reference(folder).save_pretrained(sharded, max_shard_size="60KB")
    read_source("model.path", NAME)
    assert not any("safetensors" in file for file in hub.downloaded())
    for _ in range(2):
        assert_loads(folder)
    assert sorted(hub.downloaded()) == sorted({path.name for path in sharded.iterdir()} - {"consolidated.safetensors"})


def test_a_plan_fetches_config_json_alone(hub):
    main(["plan", "--model.path", NAME])
    assert hub.downloaded() == ["config.json"]


def test_a_revision_is_asked_for(hub, folder):
    assert_loads(folder, f"{NAME}@v2")
    assert all(f"/{NAME}/resolve/v2/" in path for _, path in hub.requests if "/resolve/" in path)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_the_cache_serves_when_the_hub_errs(hub, folder, capsys, status):
    load()
    hub.fault = lambda file: status
    assert_loads(folder)
    assert f"{NAME} comes from the cache" in capsys.readouterr().err


def test_a_silent_hub_is_waited_for_once(hub, folder, monkeypatch, capsys):
    assert download._SECONDS_WITH_CACHE < 30
    hub.models["owner/other"] = folder
    load(), load("owner/other")
    monkeypatch.setattr(download, "_SECONDS_WITH_CACHE", 0.5)
    hub.fault, hub.requests = lambda file: "silent", []
    assert_loads(folder)
    assert_loads(folder, "owner/other")
    assert len(hub.requests) == 1
    assert "sent no data" in capsys.readouterr().err


def test_offline_nothing_is_asked(hub, folder, monkeypatch, capsys):
    load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_loads(folder)
    assert (hub.requests, capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize(("fault", "message"), [("silent", "sent no data"), (401, "401")])
def test_with_no_cache_the_hubs_failure_is_named(hub, monkeypatch, fault, message):
    monkeypatch.setattr(download, "_SECONDS_WITHOUT_CACHE", 0.5)
    hub.fault = lambda file: fault
    with pytest.raises(minirl.UserError, match=f"model.path: {NAME} .*{message}"):
        load()


def test_a_file_that_the_hub_fails_to_give_is_never_taken_for_absent(hub, folder):
    hub.fault = lambda file: 401 if file == "generation_config.json" else None
    for _ in range(2):  # the second time, part of the model is in the cache
        with pytest.raises(minirl.UserError, match="401"):
            load()
    hub.fault = lambda file: None
    assert (read_source("model.path", NAME).folder / "generation_config.json").exists()


def test_a_new_commit_replaces_the_cached_one_and_is_never_mixed_with_it(hub, tmp_path):
    earlier = read_source("model.path", NAME)
    hub.models[NAME], hub.commit = tiny.write_model(tmp_path / "newer", spread=0.2), "b" * 40
    with pytest.raises(minirl.UserError, match="new commit"):
        earlier.weights(show_progress=False)
    assert_loads(tmp_path / "newer")
    assert (earlier.commit, read_source("model.path", NAME).commit) == ("a" * 40, "b" * 40)


@pytest.mark.parametrize(
    ("file", "fault", "methods"),
    [
        ("tokenizer.json", 401, ["HEAD", "GET"]),
        *(("model.safetensors", fault, ["HEAD", "GET"]) for fault in (403, 404, 503, "silent")),
        *(("model.safetensors", fault, ["GET"]) for fault in (403, "silent")),
    ],
)
def test_a_new_commit_that_comes_in_part_leaves_the_whole_cached_one_in_use(
    hub, folder, tmp_path, monkeypatch, capsys, file, fault, methods
):
    load()
    hub.models[NAME], hub.commit = tiny.write_model(tmp_path / "newer", spread=0.2), "b" * 40
    hub.fault, hub.faulty_methods = {file: fault}.get, methods
    monkeypatch.setattr(download, "_SECONDS_WITH_CACHE", 1)
    earlier_threads = set(threading.enumerate())
    assert_loads(folder)
    assert f"the hub failed, so {NAME} comes from the cache" in capsys.readouterr().err
    hub.fault, hub.faulty_methods = lambda file: 401, ["HEAD", "GET"]
    hub.closing.set()  # so that the abandoned download ends
    wait_until(lambda: not any(thread.name == "background" for thread in set(threading.enumerate()) - earlier_threads))
    download._silent_hubs.clear()
    assert read_source("model.path", NAME).commit == "a" * 40  # though the cache's own ref has moved


def test_a_new_commit_is_taken_once_it_is_whole_and_a_preview_fetches_none_of_its_weights(hub, folder, tmp_path):
    load()
    hub.models[NAME], hub.commit = tiny.write_model(tmp_path / "newer", spread=0.2), "b" * 40
    hub.requests.clear()
    assert download.locate("model.path", NAME, DESCRIPTION_FILES).name == hub.commit
    assert "model.safetensors" not in hub.downloaded()
    hub.fault = {"model.safetensors": 403}.get
    assert_loads(folder)
    hub.fault = lambda file: None
    assert_loads(tmp_path / "newer")


def test_with_no_cache_silence_on_a_shard_names_the_hub_and_does_not_delay_the_exit(hub, folder, tmp_path):
    hub.models[NAME] = sharded = shutil.copytree(folder, tmp_path / "sharded")
    (sharded / "model.safetensors").unlink()
    tiny.load_reference(folder).save_pretrained(sharded, max_shard_size="60KB")
    hub.fault = lambda file: "silent" if file.startswith("model-00002") else None
    program = (
        "from minirl.model import download; download._SECONDS_FOR_WEIGHTS = 1; "
        f"folder = download.locate('model.path', '{NAME}', ['config.json']); "
        f"download.fetch_weights('model.path', '{NAME}', folder, False)"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_ETAG_TIMEOUT": "1000"}
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=tiny.ROOT, env=environment, capture_output=True, text=True, timeout=200)
    assert f"UserError: model.path: the hub did not give the weights of {NAME}. {hub.url} sent no data" in ended.stderr


def test_a_download_may_take_any_time_while_data_comes(monkeypatch):
    sizes = list(range(1, 7))
    monkeypatch.setattr(download, "bytes_under", lambda folder: sizes.pop() if sizes else time.monotonic())

    def slow_work():
        wait_until(lambda: not sizes)
        return "whole"

    assert download._Repo.named(NAME).download(slow_work, silent_seconds=0.7) == "whole"
