"""After each injected fault, a job either gives the result of a fault-free run or raises a clear error."""

import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import clusters, fits, oracles

import lakm_scale
from lakm_scale import InputError, LakmError, StoreError, convert, load_model, suspects
from lakm_scale.execution.job import open_job

slow = pytest.mark.slow


@pytest.fixture
def store(tmp_path, small_partitions):
    points, predicted = fits.make_rows()
    return convert(points, tmp_path / "store", labels=predicted)


@pytest.fixture(scope="module")
def trigger_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("triggers")


@pytest.fixture(scope="module")
def killable_client(tmp_path_factory, trigger_directory):
    """The client of a cluster that loses one worker for each file in `trigger_directory`."""
    with clusters.start_cluster(tmp_path_factory.mktemp("workers"), 2) as client:
        client.register_plugin(clusters.WorkerKillerPlugin(trigger_directory))
        yield client


def make_child_environment():
    """Return an environment in which a subprocess can import `support`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "phases"),
    [
        ("auto", "float32", ["sample", "assign"]),
        ("fast-filtering", "float32", ["fast-filtering"]),  # its first pass is the quantile selection
        ("det", "uint8", ["det"]),  # histograms
        ("det", "float32", ["det", "columns"]),
        ("euclidean ergun", "float32", ["ergun"]),  # geometric medians
        ("thresholded", "float32", ["assign", "outliers"]),
        ("suspects", "float32", ["suspects"]),
    ],
    ids=str,
)
def test_job_survives_killed_worker(
    name, dtype, phases, killable_client, trigger_directory, tmp_path, small_partitions
):
    points, predicted = fits.make_rows(200_000 if dtype == "uint8" else 40_000, dtype)
    store = convert(points, tmp_path / "store", labels=predicted)
    for phase in phases:
        (trigger_directory / phase).touch()
    if name == "suspects":
        assert suspects(store, client=killable_client, random_state=0) == suspects(store, random_state=0)
    else:
        parameters = {"alpha": 0.01} if "ergun" in name else {}
        model = fits.make_model(name, client=killable_client, **parameters).fit(store)
        fits.assert_identical(model, fits.make_model(name, **parameters).fit(store))
        if dtype == "uint8":  # columns that are computed from histograms need no tasks on the cluster
            assert [phase["tasks"] for phase in model.report_["phases"] if phase["name"] == "columns"] == [0]
    assert not os.listdir(trigger_directory)


# Arguments: space-separated lists of comma-separated kill points, one list for each output; then the command line.
KILLED_FIT_SCRIPT = """
import itertools, os, signal, sys
from lakm_scale.cli import main
from lakm_scale.execution.checkpoint import journal
journal.MIN_CHECKPOINT_SECONDS = 0
FILE_EVENTS = {"open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir"}
NEVER = -1

def fit_in_fork(output, kill_point):
    '''Return the exit code of a fit that is killed at its file system operation number `kill_point`.'''
    if os.fork():
        return os.waitstatus_to_exitcode(os.wait()[1])
    operation_indices = itertools.count()

    def kill_at_operation(event, arguments):
        if event in FILE_EVENTS and next(operation_indices) == kill_point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_operation)
    main([*sys.argv[2:], "--out", output, "--overwrite"], standalone_mode=False)
    os._exit(0)

main([*sys.argv[2:], "--out", "expected"], standalone_mode=False)
for index, kill_points in enumerate(sys.argv[1].split()):
    exit_codes = [fit_in_fork(f"out-{index}", int(point)) for point in [*kill_points.split(","), NEVER]]
    assert set(exit_codes) <= {0, -signal.SIGKILL} and exit_codes[-1] == 0, exit_codes
    print("killed", exit_codes.count(-signal.SIGKILL))
"""


@slow
@pytest.mark.parametrize(
    "flags", ["", "--method det --alpha 0.1 --memory-limit 4MB", "--estimator thresholded-kmeans -k 3"]
)
def test_fit_resumes_after_sigkill_at_random_points(flags, store, tmp_path):
    rng = random.Random(flags)
    scratch_dir = tmp_path / "scratch"
    scratch_dir.mkdir()
    output_count = 2
    kill_points = " ".join(",".join(str(rng.randrange(800)) for _ in range(4)) for _ in range(output_count))
    arguments = ["fit", store.path, "--seed", "0", "--scratch-dir", scratch_dir, *flags.split()]
    command = [sys.executable, "-c", KILLED_FIT_SCRIPT, kill_points, *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert sum(int(line.split()[1]) for line in process.stdout.splitlines() if line.startswith("killed")) >= 3
    for index in range(output_count):
        fits.assert_identical(load_model(tmp_path / f"out-{index}"), load_model(tmp_path / "expected"))
    assert not os.listdir(scratch_dir)
    assert not list(tmp_path.glob(".*"))


# Arguments: the scheduler's address, and the directory for the tasks' marker files.
BLOCKED_CLIENT_SCRIPT = """
import functools, pathlib, sys
from tests.support import clusters
from lakm_scale.execution.job import open_job
task = functools.partial(clusters.run_until_cancelled, pathlib.Path(sys.argv[2]))
with open_job(client=sys.argv[1]) as context:
    clusters.map_on_executor(context, task, range(8))
"""


@slow
def test_tasks_stop_after_client_is_killed(client, tmp_path):
    command = [sys.executable, "-c", BLOCKED_CLIENT_SCRIPT, client.scheduler.address, tmp_path]
    with subprocess.Popen(command, env=make_child_environment()) as process:
        clusters.wait_until(lambda: len(os.listdir(tmp_path)) == 2)
        process.kill()
    clusters.wait_until(lambda: not os.listdir(tmp_path))


@slow
@pytest.mark.parametrize(("name", "full_path"), [("mean", "labels"), ("det", "scratch"), ("thresholded", "scratch")])
def test_full_disk_on_workers_is_reported_and_fit_can_be_rerun(name, full_path, store, client, tmp_path):
    scratch_dir = tmp_path / "scratch"
    scratch_dir.mkdir()
    model = fits.make_model(name, client=client, scratch_dir=scratch_dir)
    original_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    client.run(clusters.limit_file_size, 5000)
    try:
        with pytest.raises(InputError, match=rf"no space to write {tmp_path}/\.?{full_path}"):
            model.fit(store, labels_out=tmp_path / "labels")
    finally:
        client.run(clusters.limit_file_size, original_limit)
    assert not (tmp_path / "labels").exists()
    fits.assert_identical(model.fit(store, labels_out=tmp_path / "labels"), fits.make_model(name).fit(store))
    assert not os.listdir(scratch_dir)


FULL_DISK_SCRIPT = """
import os, sys
from tests.support import fits
from lakm_scale import InputError
from lakm_scale.execution.checkpoint import journal
journal.MIN_CHECKPOINT_SECONDS = 0
store, disk, name, role = sys.argv[1:]

def fill_disk(event):
    if event.phase != "sample" and event.rows > 20_000 and not os.path.exists(f"{disk}/filler"):
        os.system(f"cat /dev/zero > {disk}/filler 2> /dev/null")

labels_path = f"{disk}/labels" if role == "labels" else f"{disk}-labels"
model = fits.make_model(name, scratch_dir=disk if role == "scratch" else None, progress=fill_disk, n_jobs=1)
try:
    model.fit(store, labels_out=labels_path)
except InputError as error:
    print(error)
assert not os.path.exists(labels_path)
os.remove(f"{disk}/filler")
model.set_params(progress=False).fit(store, labels_out=labels_path)
assert fits.count_tasks(model, "resumed_tasks")
fits.assert_identical(model, fits.make_model(name).fit(store))
"""


def run_in_mount_namespace(mount_command, *command, **options):
    """Run the shell line `mount_command` and then `command` in a private mount namespace, and return the output."""
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*shell, mount_command], capture_output=True).returncode:
        pytest.skip("This system does not allow unprivileged mount namespaces.")
    script = f'{mount_command} && exec "$@"'
    process = subprocess.run([*shell, script, "sh", *command], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@slow
@pytest.mark.parametrize(("name", "role"), [("auto", "labels"), ("thresholded", "scratch")])
def test_fit_resumes_after_full_file_system_is_cleared(name, role, store, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = [sys.executable, "-c", FULL_DISK_SCRIPT, store.path, disk, name, role]
    output = run_in_mount_namespace(f"mount -t tmpfs -o size=8m none {disk}", *command, env=make_child_environment())
    assert f"no space to write {disk}" in output


@slow
def test_fit_with_read_only_installation_and_home(store, tmp_path):
    """The kernel cache is empty and read-only, so the fit compiles its kernels."""
    site = tmp_path / "site"
    shutil.copytree(Path(lakm_scale.__file__).parent, site / "lakm_scale", ignore=shutil.ignore_patterns("__py*"))
    cache_variables = ("LAKM_CACHE_DIR", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in cache_variables}
    environment |= {"PYTHONPATH": str(site), "HOME": str(site)}
    mount_command = f"mount --bind {site} {site} && mount -o remount,ro,bind {site} && ! touch {site}/probe"
    command = [sys.executable, "-m", "lakm_scale", "fit", store.path, "--method", "mean", "--out", "out"]
    run_in_mount_namespace(mount_command, *command, env=environment, cwd=tmp_path)
    fits.assert_identical(load_model(tmp_path / "out"), fits.make_model("mean").fit(store))


def test_worker_error_reaches_caller_and_leaves_no_output(client, tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(20_000, 4, 3)
    store = convert(points, tmp_path / "store", labels=predicted)
    os.remove(store.segments[7].points.get_chunk_path(0))
    with pytest.raises(StoreError, match="segments/7/points"):
        fits.make_model("mean", client=client).fit(store, labels_out=tmp_path / "labels")
    assert os.listdir(tmp_path) == ["store"]


@slow
@pytest.mark.parametrize("damage", ["deleted", "truncated", "flipped"])
def test_corrupt_chunk_on_cluster_is_named(damage, store, client, tmp_path):
    chunk_path = store.segments[7].points.get_chunk_path(1)
    data = bytearray(chunk_path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage == "deleted":
        chunk_path.unlink()
    else:
        chunk_path.write_bytes(data[:-5] if damage == "truncated" else data)
    with pytest.raises(StoreError, match=str(chunk_path)):
        fits.make_model("auto", client=client).fit(store, labels_out=tmp_path / "labels")
    assert not (tmp_path / "labels").exists()


@slow
def test_task_that_kills_every_worker_raises_error(tmp_path):
    with (
        clusters.start_cluster(tmp_path, 1, scheduler_kwargs={"allowed_failures": 0}) as client,
        open_job(client=client) as context,
        pytest.raises(LakmError, match="Workers died repeatedly"),
    ):
        clusters.map_on_executor(context, os._exit, [1])


@slow
def test_scheduler_shutdown_raises_error(store, tmp_path):
    with clusters.start_cluster(tmp_path, 1) as client:
        is_closed = False

        def close_cluster(event):
            nonlocal is_closed
            if event.phase == "assign" and event.rows and not is_closed:
                is_closed = True
                client.cluster.close()

        with pytest.raises(LakmError, match="cancelled this job or disconnected"):
            fits.make_model("mean", client=client, progress=close_cluster).fit(store, labels_out=tmp_path / "labels")
    assert not (tmp_path / "labels").exists()
