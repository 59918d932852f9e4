"""General-purpose trainers, and averager's own Keeper."""

from averager.discovery.candidates import Directory
from averager.discovery.metadata import Metadata, get_nested, to_count
from averager.formats import keeper_index
from averager.state_dicts.extraction import Conventions
from averager.storage import paths

_COMPOSER_LOADER = "composer.Trainer(model=model, load_path={path}, load_weights_only=True)"


def read_composer(found: Metadata) -> None:
    """The step is called `batch`, and the EMA is swapped with the model for saving."""
    timestamp = found.get("state", "timestamp", "Timestamp") or found.get("state", "timestamp")
    if (batch := to_count(get_nested(timestamp, "batch"))) is None:
        return
    found.step, found.epoch = batch, to_count(get_nested(timestamp, "epoch"))
    found.set_scores({}, is_complete=True)
    found.conventions = Conventions(loader=_COMPOSER_LOADER)
    algorithms, model = found.get("state", "algorithms"), ("state", "model")
    for index, algorithm in enumerate(algorithms if isinstance(algorithms, list) else ()):
        if get_nested(algorithm, 0) == "EMA" and get_nested(algorithm, -1, "ema_weights_active") is True:
            raw = ("state", "algorithms", index, 1, "ema_model")
            found.conventions = found.conventions._replace(raw=raw, ema=model, main=model)


def read_keras(found: Metadata) -> None:
    """File names count epochs from 1, and logs from 0."""
    if found.file_name.endswith((".keras", ".h5")):
        found.log_offsets["epoch"] = -1


def read_stable_baselines(found: Metadata) -> None:
    """Each call of `learn` stores when it started, and at which step."""
    first_step = to_count(found.scores.get("_num_timesteps_at_start"))
    if first_step is not None and "start_time" in found.scores:
        found.session = found.scores["start_time"], first_step
        found.set_scores({}, is_complete=True)


def read_keeper(found: Metadata) -> None:
    """A Keeper's index is authoritative: a file that it does not list was never committed."""
    if keeper_index.INDEX_FILE_NAME not in found.siblings or found.folder is None:
        return
    index, snapshots, found.missing_files = found.folder.get_cached(_read_keeper_index)
    if (snapshot := snapshots.get(found.file_name)) is None:
        found.skip = "not in the Keeper's index"
        return
    found.counters = {"step": {}, "epoch": {}}
    found.step, found.epoch, found.index = snapshot.step, snapshot.epoch, snapshot.step
    found.series, found.metric = "ema" if snapshot.ema else "raw", "score"
    found.set_scores({"score": snapshot.score}, "the Keeper's index", is_complete=True)
    found.modes = {"score": index.mode} if index.mode else {}
    found.is_abandoned = not index.is_on_current_branch(snapshot)


def _read_keeper_index(
    directory: Directory,
) -> tuple[keeper_index.KeeperIndex, dict[str, keeper_index.Snapshot], dict[str, str]]:
    name = keeper_index.INDEX_FILE_NAME
    index = keeper_index.parse_index(directory.read(name), paths.format_path(directory.path))
    snapshots = {snapshot.file: snapshot for snapshot in index.snapshots}
    return index, snapshots, {file: name for file in snapshots if file not in directory.names}


LAYOUTS = (read_composer, read_keras, read_stable_baselines, read_keeper)
