"""S3, the disk and the tracking server fail. These meet the same code with or without Ray, so most go without."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from raypath.errors import InputError, RunError
from raypath.storage import files
from tests.builders import prepare_here, train_here
from tests.jobs.servers import answers, free_port, kill_tree, mlflow_server, wait_for

pytestmark = pytest.mark.cluster


def statuses(prepared):
    return {entry.patient: (entry.status, entry.reused) for entry in prepared.ledger if entry.input == "slide"}


def test_throttling_is_retried_and_an_object_that_keeps_failing_fails_alone(cloud, reference):
    output = "output=s3://work/errors"
    with (
        cloud.s3.failing("GET /work/study/1.svs", 503, "SlowDown", times=2),
        cloud.s3.failing("PUT /work/errors/bags/.*/part-", 503, "SlowDown", times=2),
        cloud.s3.failing("GET /work/study/2.svs", 403, "AccessDenied"),
        cloud.s3.failing("GET /work/study/3.svs", 400, "InvalidObjectState"),
    ):
        prepared = prepare_here(reference.study, output)
    assert {entry.patient: entry.reason.partition(" for ")[0] for entry in prepared.failures} == {
        "p02": "S3 answered AccessDenied",
        "p03": "S3 answered InvalidObjectState",
    }

    again = statuses(prepare_here(reference.study, output))
    assert again == {patient: ("done", patient not in ("p02", "p03")) for patient in again}
    reference.assert_same_bags("s3://work/errors")


def test_s3_out_of_reach_is_said_in_a_line(cloud, reference):
    nowhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    printed = cloud.start("jobs/prepare.py", reference.study, **nowhere).ends_with(2)
    assert f"{reference.study}: S3 is out of reach" in printed


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MB."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_stops_the_job_with_a_message_and_loses_nothing(cloud, two_nodes, reference, small_disk):
    output, filler = f"{small_disk}/out", small_disk / "filler"

    def fill():
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            filler.write_bytes(bytes(shutil.disk_usage(small_disk).total))

    half = (reference.folder / "cohort.csv").read_text().splitlines()[:9]
    files.write_bytes("s3://work/study/half.csv", "\n".join(half).encode())
    prepare_here(reference.study, f"output={output}", "cohort=half.csv")
    ledger = files.read_bytes(f"{output}/ledger.csv")

    with cloud.s3.at("GET /work/study/9.svs", fill):
        job = cloud.start("jobs/prepare.py", reference.study, f"output={output}", "compute.gpus=0")
        assert "the disk is full. Free some space and run again" in job.ends_with(1)
    assert files.read_bytes(f"{output}/ledger.csv") == ledger

    filler.unlink()
    rerun = statuses(prepare_here(reference.study, f"output={output}"))
    assert [reused for _, reused in rerun.values()][:8] == [True] * 8
    reference.assert_same_bags(output)


def test_a_study_outlasts_its_tracking_server_and_a_rerun_records_it(cloud, reference, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    port = free_port()
    address, settings = f"http://127.0.0.1:{port}", ("name=outage", "output=s3://work/outage")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address.replace("//", "//user:hunter2@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    shutil.copy(cloud.folder / "mlflow.db", tmp_path)  # saves making its tables

    def start(servers):
        server = servers.enter_context(mlflow_server(tmp_path, port, cloud.environment))
        wait_for(lambda: answers(f"{address}/health"), "MLflow")
        return server

    with pytest.raises(InputError, match=f"MLflow at {address} cannot be used: it does not answer"):
        train_here(reference.study, *settings)
    assert not files.exists("s3://work/outage")

    with ExitStack() as servers:
        server = start(servers)
        with (
            cloud.s3.at("PUT /work/outage/cache/fits/.*/fit.json", lambda: kill_tree(server)),
            pytest.raises(RunError, match=f"MLflow at {address} failed: it does not answer") as raised,
        ):
            train_here(reference.study, *settings)
    assert "hunter2" not in str(raised.value)
    reference.assert_same_predictions("s3://work/outage")
    assert files.exists("s3://work/outage/report.html")

    with ExitStack() as servers:
        start(servers)
        assert train_here(reference.study, *settings).reused_fits == 2
        client = MlflowClient(address, address)
        runs = client.search_runs([client.get_experiment_by_name("outage").experiment_id])
        assert sorted(run.info.status for run in runs) == ["FINISHED", "FINISHED", "KILLED"]
        assert len(client.search_model_versions("name='outage-mpath_net'")) == 1
    assert b"hunter2" not in (tmp_path / "mlflow.db").read_bytes()
