"""`gpumem doctor` on simulated machines, sound and broken."""

import json
import os
import resource
import subprocess

import pytest
from support import attempt, compiler, run

LIVE = ["interception", "ncclMemAlloc", "two processes", "descriptors"]


@pytest.fixture
def doctor(prefix):
    def examine(*arguments, limit=None, **settings):
        command = [prefix / "bin" / "gpumem", "doctor", "--json", *arguments]
        env = os.environ | {name: str(value) for name, value in settings.items()}
        result = subprocess.run(command, env=env, stdout=subprocess.PIPE, preexec_fn=limit)
        found = json.loads(result.stdout)
        assert result.returncode == (0 if found["ok"] else 1)
        for check in found["checks"]:
            assert check["fix"] or check["status"] not in ("failed", "warning")
        return found

    return examine


def having(status, found):
    return {
        c["name"]: f"{c['detail']} {c['fix']}" for c in found["checks"] if c["status"] == status
    }


def test_a_sound_machine_passes_and_leaves_no_trace(doctor, tmp_path):
    found = doctor("--sim", "--device", "1", GPUMEM_TRACE=tmp_path / "job.trace")
    assert found["ok"] and found["simulated"]
    assert set(LIVE) <= set(having("ok", found))
    assert having("warning", found) == {}
    assert found["settings"]["GPUMEM_TRACE"] == str(tmp_path / "job.trace")
    assert not list(tmp_path.iterdir())


def test_the_settings_are_those_of_gpumem_run(prefix):
    text = run(prefix / "bin" / "gpumem", "doctor", "--sim", env={"NO_COLOR": 1})
    assert "GPUMEM_MALLOC_CACHE=off  (on under `gpumem run --cache`)" in text
    assert [line for line in text.splitlines() if line.endswith("=")] == []


def test_the_text_has_the_peer_matrix(prefix):
    env = {"GPUMEM_SIM_DEVICES": 3, "GPUMEM_SIM_PEERS": "0,2;1", "NO_COLOR": 1}
    text = run(prefix / "bin" / "gpumem", "doctor", "--sim", env=env)
    assert "   0    -   no  yes\n   1   no    -   no\n   2  yes   no    -\n" in text
    assert text.endswith("0 failures, 0 warnings, on the simulator.\n")


@pytest.mark.parametrize(
    ("mode", "state"),
    [
        ("unsupported", "not_advertised"),
        ("not-permitted", "not_permitted"),
        ("not-supported", "refused"),
        ("working", "working"),
    ],
)
def test_fabric_is_tried(doctor, mode, state):
    found = doctor("--sim", GPUMEM_SIM_FABRIC=mode)
    assert found["ok"]
    assert [device["fabric"] for device in found["devices"]] == [state] * 2


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [
        ({"GPUMEM_SIM_VMM": 0}, "VMM", "missing on every device"),
        ({"GPUMEM_SIM_DRIVER": 12000}, "driver", "12.5"),
        ({"GPUMEM_SIM_STUBS": "unknown"}, "interception", "caches are off"),
        ({"GPUMEM_INTERCEPT": "off"}, "interception", "GPUMEM_INTERCEPT"),
        ({"GPUMEM_CACHE_MAX": "lots"}, "settings", 'GPUMEM_CACHE_MAX="lots"'),
        ({"GPUMEM_ZERO": "2", "GPUMEM_LOG": "off"}, "settings", 'GPUMEM_ZERO="2"'),
        ({"GPUMEM_SOCKET_DIR": "/no/such/folder"}, "settings", "No such file"),
        ({"GPUMEM_CAHCE": "off"}, "settings", "Rename it to GPUMEM_CACHE."),
        ({"GPUMEM_CACHE_SIZE": "1G"}, "settings", "GPUMEM_CACHE_SIZE is not a setting"),
    ],
)
def test_warnings_name_their_cause(doctor, settings, name, words):
    found = doctor("--sim", **settings)
    assert found["ok"]
    assert words in having("warning", found)[name]


@pytest.mark.parametrize(
    ("successor", "cost"),
    [
        ("cuModuleLoad_v2", "asking the driver about each host address"),
        ("cuMemSetAccess_v2", "not intercepting all of the driver"),
        ("cuMemFree_v3", "every query goes to the driver"),
    ],
)
def test_an_unknown_successor_costs_what_rests_on_it(doctor, sim_dir, tmp_path, successor, cost):
    # This driver has the successor itself, and the rest through the simulator, by another name.
    def link(name, source, *options):
        command = [compiler("c"), "-shared", "-xc", "-", "-o", tmp_path / name, f"-L{tmp_path}"]
        run(*command, "-Wl,--no-as-needed", *options, input=source)

    link("librest.so", "")
    link("libcuda.so.1", f"int {successor}(void) {{ return 1; }}", "-lrest")
    (tmp_path / "librest.so").unlink()
    (tmp_path / "librest.so").symlink_to(sim_dir / "libcuda.so.1")
    found = doctor(LD_LIBRARY_PATH=tmp_path)
    assert found["ok"]
    warning = having("warning", found)["interception"]
    assert successor in warning and cost in warning


def test_a_low_limit_is_noticed(doctor):
    found = doctor("--sim", limit=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
    assert "ulimit -n" in having("warning", found)["limits"]


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        ([], {"GPUMEM_SIM_DEVICES": 0}, "Ask the scheduler"),
        ([], {"CUDA_VISIBLE_DEVICES": "7"}, 'CUDA_VISIBLE_DEVICES="7"'),
        (["--device", "2"], {}, "no device 2"),
    ],
)
def test_with_no_device_the_rest_is_still_checked(doctor, arguments, settings, words):
    found = doctor("--sim", *arguments, **settings)
    [failure] = having("failed", found).values()
    assert words in failure
    assert list(having("skipped", found)) == LIVE
    assert {"library", "settings", "limits"} <= set(having("ok", found))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 34;", "stubs"),
        ("return 802;", "fabricmanager"),
        ("return 803;", "kernel module"),
        ("for (;;) pause();", "no answer within 3 s"),
    ],
)
def test_a_broken_driver_is_explained(doctor, tmp_path, body, words):
    source = f"#include <unistd.h>\nint cuInit(unsigned flags) {{ {body} }}"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1", input=source)
    found = doctor("--timeout", "3" if "pause" in body else "60", LD_LIBRARY_PATH=tmp_path)
    assert words in having("failed", found)["driver"]


def test_with_no_driver_it_offers_the_simulator(prefix):
    result = attempt(prefix / "bin" / "gpumem", "doctor", env={"LD_LIBRARY_PATH": ""})
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("needs a machine without NVIDIA's driver")
    assert result.returncode == 1
    assert "`gpumem run --sim`" in " ".join(result.stdout.split())


TOOLS_OUTPUT = {
    "mpichversion": "MPICH Version:      4.3.0\nMPICH configure: --with-cuda=/usr/local/cuda",
    "ompi_info": "ompi:version:full:5.0.7\nmca:opal:base:param:opal_cuda_support:value:$CUDA_IS_ON",
    "ucx_info": "# Library version: ${UCX:-1.18.0}\n# Configured with: --with-cuda",
}


@pytest.fixture
def mpi_path(tmp_path):
    for name, text in TOOLS_OUTPUT.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{text}"\n')
        (tmp_path / name).chmod(0o755)
    return tmp_path


def test_a_slow_mpi_tool_is_not_blamed_on_the_gpu(doctor, mpi_path):
    (mpi_path / "ompi_info").write_text("#!/bin/sh\nexec /bin/sleep 10\n")
    found = doctor("--sim", "--timeout", "3", PATH=mpi_path)
    assert "ompi_info" in having("failed", found)["MPI"]


@pytest.mark.parametrize(("status", "verdict"), [(0, "ok"), (1, "note")])
def test_a_missing_mps_daemon_is_noted(doctor, tmp_path, status, verdict):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\nread line && [ "$line" = get_server_list ] && exit {status}\n')
    control.chmod(0o755)
    found = having(verdict, doctor("--sim", PATH=tmp_path))["MPS"]
    assert ("nvidia-cuda-mps-control -d" in found) == (verdict == "note")


def test_each_mpi_on_the_path_is_named(doctor, mpi_path):
    assert "on the path" in having("note", doctor("--sim", PATH="/nonexistent"))["MPI"]
    found = doctor("--sim", PATH=mpi_path, MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE="disabled")
    sound = having("ok", found)
    assert sound["MPICH"].startswith("4.3.0: ") and "its handle cache is off" in sound["MPICH"]
    assert sound["Open MPI"].startswith("5.0.7") and sound["UCX"].startswith("1.18.0")
    assert "handles for ncclMemAlloc blocks" in sound["UCX"]
    assert having("warning", found) == {}
    future = having("note", doctor("--sim", PATH=mpi_path, UCX="1.99.0"))
    assert "the driver's answers" in future["UCX"]


@pytest.mark.parametrize(
    ("settings", "name", "fix"),
    [
        ({"MPICH_CH4_IPC_GPU_HANDLE_CACHE": "generic"}, "MPICH", "Unset MPICH_CH4"),
        ({"CUDA_IS_ON": "false"}, "Open MPI", "OMPI_MCA_opal_cuda_support=true"),
        ({"UCX": "1.9.0"}, "UCX", "UCX_MEMTYPE_CACHE=n"),
        ({"GPUMEM_SHARE": "No"}, "MPI", "Unset GPUMEM_SHARE"),
        ({"SLURM_GPUS_PER_TASK": "1"}, "Slurm", "--gres-flags=allow-task-sharing"),
        ({"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, "Slurm", "--gres-flags=allow-task-sharing"),
        ({"SLURM_TRES_PER_TASK": "cpu=4", "SLURM_GPU_BIND": "none"}, None, None),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, None, None),
        ({"GPUMEM_TRITON": "on"}, None, None),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GRES_FLAGS": "allow-task-sharing"}, None, None),
    ],
)
def test_what_spoils_an_mpi_gets_a_warning(doctor, mpi_path, settings, name, fix):
    warnings = having("warning", doctor("--sim", PATH=mpi_path, **settings))
    assert list(warnings) == ([name] if name else [])
    assert not name or fix in warnings[name]
