"""Finding a model's files: in a folder, or on the hub, with the hub's cache to fall back on.

Files are asked for by name, as transformers does, because a mirror may serve a model's files and not their listing.
The small files come first. The weights come once all checks have passed, and from the same commit. But a new commit
replaces a whole cached one only once its weights have arrived too, since a run cannot go back on its tokenizer.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

from minirl.model.adapter import ADAPTER_CONFIG, ADAPTER_FILES, VERL_FOLDER, WEIGHT_FILES
from minirl.model.description import DESCRIPTION_FILES, code_files
from minirl.model.weight_files import ENTRY_FILES, VALUE_HEAD_FILES, has_weights, weight_files
from minirl.model.weights import refuse_verl_shards
from minirl.utils.console import say
from minirl.utils.deadline import in_background
from minirl.utils.errors import UserError, hub_errors, without_tokens
from minirl.utils.files import bytes_under
from minirl.utils.phases import phase

_Result = TypeVar("_Result")
# How long the hub may send nothing, when there is a cached copy to use instead and when there is none.
_SECONDS_WITH_CACHE = 15.0
_SECONDS_WITHOUT_CACHE = 60.0
_SECONDS_FOR_WEIGHTS = 110.0  # with no cached copy. They reach the disk in large pieces
_DOWNLOADS_AT_ONCE = 8
_silent_hubs: set[str] = set()  # so that a process waits only once, however many cached models it reads


def locate(setting: str, path: str, files: Sequence[str], needs_weights: bool = False) -> Path:
    """Return the folder of a setting's model. From the hub, fetch those of the small `files` that the model has.

    They are fetched in order, so a cached copy that has the last of them is whole.
    """
    folder = _find(setting, path, files, needs_weights)
    if needs_weights:
        refuse_verl_shards(folder, f"{setting}: {path}")
    return folder


def _find(setting: str, path: str, files: Sequence[str], needs_weights: bool) -> Path:
    if os.path.exists(Path(path, "metrics.jsonl")) and not os.path.exists(Path(path, "config.json")):
        raise UserError(
            f"{setting}: {path} is a run folder. Its model is in {path}/model, once the run has finished. "
            f"A checkpoint, {path}/checkpoints/step-N, serves as well."
        )
    if os.path.isdir(path):
        return Path(path)
    if os.path.isabs(path):
        raise UserError(f"{setting}: {path} is not a folder.")
    repo = _Repo.named(path)
    _show_progress_bars(False)
    with hub_errors(f"{setting}: {path} is not a folder, and the hub did not give it."):
        if cached := repo.cached_copy(files[-1]) or repo.cached_adapter():
            return _newest_or_cached(repo, files, cached, with_weights=needs_weights and has_weights(cached))
        return repo.download(lambda: repo.fetch_snapshot(files), _SECONDS_WITHOUT_CACHE)


def fetch_weights(setting: str, path: str, folder: Path, show_progress: bool) -> None:
    """Download the weights into the `folder` that `locate` gave, unless they are there."""
    if folder == Path(path) or has_weights(folder):
        return
    repo = _Repo.named(path)
    _show_progress_bars(show_progress)
    with hub_errors(f"{setting}: the hub did not give the weights of {path}."):
        repo.download(lambda: repo.fetch_weights(folder), _SECONDS_FOR_WEIGHTS)


@dataclass(frozen=True)
class _Repo:
    name: str
    revision: str

    @classmethod
    def named(cls, path: str) -> "_Repo":
        name, _, revision = path.partition("@")
        return cls(name, revision or "main")

    def download(self, work: Callable[[], _Result], silent_seconds: float) -> _Result:
        """Return `work()`, or raise `TimeoutError` once nothing has reached the cache for `silent_seconds`."""
        with phase("downloading") as downloading:
            outcome = in_background(work)
            last_size, last_change = 0, time.monotonic()
            while not outcome.done():
                if (size := bytes_under(self._cache)) != last_size:
                    last_size, last_change = size, time.monotonic()
                if time.monotonic() - last_change > silent_seconds:
                    raise TimeoutError(f"{constants.ENDPOINT} sent no data for {silent_seconds:g} s.")
                downloading.tick()  # the watchdog leaves this wait to its own limit
                futures.wait([outcome], timeout=0.25)
            return outcome.result()

    def fetch_snapshot(self, files: Sequence[str]) -> Path:
        """Return the cache's folder for the revision, with those of the `files` that the model has."""
        try:
            folder = Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent
        except Exception as error:
            if not (_is_not_found(error) and (adapter := self._find_adapter())):
                raise
            folder = adapter
        for file in files:
            if file == DESCRIPTION_FILES[-1]:  # a copy that has it counts as whole, so these must come before
                for other in VALUE_HEAD_FILES:
                    self.fetch(other, folder)
                code_files(folder, lambda name: self.fetch(name, folder))
                self._fetch_adapter(folder)
            self.fetch(file, folder)
        if (folder / ADAPTER_CONFIG).exists():
            self._fetch_adapter(folder)
        return folder

    def _find_adapter(self) -> Path | None:
        """Return the cache's folder if the repository has an adapter's config, as one with no config.json may."""
        try:
            return Path(hf_hub_download(self.name, ADAPTER_CONFIG, revision=self.revision)).parent
        except Exception as error:
            if _is_not_found(error):
                return None
            raise

    def _fetch_adapter(self, folder: Path) -> None:
        for place in ("", f"{VERL_FOLDER}/"):
            if self.fetch(place + ADAPTER_CONFIG, folder):
                for file in ADAPTER_FILES:
                    if self.fetch(place + file, folder) and file in WEIGHT_FILES:
                        break

    def fetch_weights(self, folder: Path) -> None:
        slots = threading.Semaphore(_DOWNLOADS_AT_ONCE)

        def fetch_shard(shard: Path) -> None:
            with slots:
                self.fetch(str(shard.relative_to(folder)), folder)

        if any(self.fetch(file, folder) for file in ENTRY_FILES):
            shards = [in_background(functools.partial(fetch_shard, shard)) for shard in weight_files(folder)]
            for shard in futures.as_completed(shards):
                shard.result()

    def fetch(self, file: str, folder: Path) -> bool:
        """Bring a file into a commit's `folder` in the cache. Return False if the model has no such file."""
        if (cached := try_to_load_from_cache(self.name, file, revision=folder.name)) is not None:
            return isinstance(cached, str)
        try:
            found = hf_hub_download(self.name, file, revision=self.revision)
        except Exception as error:
            if _is_not_found(error):
                return False
            raise
        if Path(found) != folder / file:
            raise UserError("The model got a new commit while it was being fetched. Try again.")
        return True

    def cached_copy(self, last_file: str) -> Path | None:
        """Return the cache's folder for the revision. If that lacks the weights, prefer an earlier one that has them.

        The cache's ref moves to a new commit with its first file, so a ref of our own names the last whole copy.
        """
        whole_ref = f"minirl/{self.revision}"
        latest, earlier = (self._cached_folder(last_file, revision) for revision in (self.revision, whole_ref))
        if not latest or not has_weights(latest):
            return earlier if earlier and has_weights(earlier) else latest
        if latest != earlier:
            with contextlib.suppress(OSError):  # in a cache that is read-only, no ref moves
                ref_file = self._cache / "refs" / whole_ref
                ref_file.parent.mkdir(parents=True, exist_ok=True)
                ref_file.write_text(latest.name)
        return latest

    def cached_adapter(self) -> Path | None:
        """Return the cache's folder for the revision, if it has an adapter's weights."""
        return next(filter(None, (self._cached_folder(file, self.revision) for file in WEIGHT_FILES)), None)

    @property
    def _cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def _cached_folder(self, file: str, revision: str) -> Path | None:
        found = try_to_load_from_cache(self.name, file, revision=revision)
        return Path(found).parent if isinstance(found, str) else None


def _newest_or_cached(repo: _Repo, files: Sequence[str], cached: Path, with_weights: bool) -> Path:
    """Return the folder of the hub's newest commit, or with a warning the `cached` one, if the hub fails."""
    if constants.HF_HUB_OFFLINE or constants.ENDPOINT in _silent_hubs:
        return cached
    is_local_rank0 = os.environ.get("LOCAL_RANK", "0") == "0"

    def fetch_newest() -> Path:
        # This raises if the hub errs. A download would try again, and then turn to the cache without a word.
        config = "config.json" if (cached / "config.json").exists() else ADAPTER_CONFIG
        get_hf_file_metadata(hf_hub_url(repo.name, config, revision=repo.revision), timeout=None)
        folder = repo.fetch_snapshot(files)
        if with_weights and not has_weights(folder):
            _show_progress_bars(is_local_rank0 and sys.stderr.isatty())
            repo.fetch_weights(folder)
            if not has_weights(folder):
                raise FileNotFoundError("Its newest commit lacks the weights.")
        return folder

    try:
        return repo.download(fetch_newest, _SECONDS_WITH_CACHE)
    except Exception as error:  # the client passes on the errors of several libraries, which share no base
        if isinstance(error, TimeoutError):
            _silent_hubs.add(constants.ENDPOINT)
        if is_local_rank0:
            say(f"warning: the hub failed, so {repo.name} comes from the cache. {without_tokens(error)}", sys.stderr)
        return cached


def _is_not_found(error: Exception) -> bool:
    # A mirror's 404 lacks the hub's own headers, and the client then reports it as the cause of another error.
    return any(isinstance(e, HfHubHTTPError) and e.response.status_code == 404 for e in (error, error.__cause__))


def _show_progress_bars(show: bool) -> None:
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:  # or else the user has chosen
        (enable_progress_bars if show else disable_progress_bars)()
