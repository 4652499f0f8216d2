"""Forks, signals, exits and limits. Each test is a program of its own, since it changes or ends its process."""

import glob
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# conda's libgomp.so.1 is LLVM's runtime, which forgives more than GNU's, the one that pip's PyTorch has.
GNU_OPENMP = next(iter(glob.glob("/usr/lib/*-linux-gnu/libgomp.so.1")), None)
START = """
import os, resource, signal, sys, threading, time
import numpy as np
import moeblas
from blocks import HIDDEN, make_recipe, normal

x = normal(64, HIDDEN)
expected = moeblas.MoELayer(make_recipe(), threads=1)(x)

def thread_count():
    return len(os.listdir("/proc/self/task"))

def address_bytes():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
"""


def run(program, **variables):
    paths = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-c", START + textwrap.dedent(program)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.fixture(params=["its own OpenMP", "GNU's OpenMP"])
def openmp(request):
    if request.param == "its own OpenMP":
        return {}
    if GNU_OPENMP is None:
        pytest.skip("there is no libgomp")
    return {"LD_PRELOAD": GNU_OPENMP}


def test_a_forked_child_packs_and_computes_on_threads_of_its_own(openmp):
    run(
        """
        import multiprocessing

        def work(_):
            return layer(x), moeblas.MoELayer(make_recipe())(x), thread_count()

        layer = moeblas.MoELayer(make_recipe())
        layer(x)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for inherited, packed, threads in pool.map_async(work, range(4)).get(60):
                assert (inherited == expected).all() and (packed == expected).all() and threads == 2
    """,
        **openmp,
    )


def test_tensors_run_on_pytorchs_workers_but_not_after_a_fork(openmp):
    pytest.importorskip("torch")
    run(
        """
        from concurrent.futures import ThreadPoolExecutor
        import torch, moeblas.torch

        def first_call():
            torch.ones(1 << 20).sin()
            before = thread_count()
            assert (layer(torch.from_numpy(x)).numpy() == expected).all()
            return thread_count() - before

        def collate(_):
            torch.set_num_threads(2)
            return layer(torch.from_numpy(x))

        torch.set_num_threads(2)
        layer = moeblas.torch.MoELayer(make_recipe())
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(first_call).result() == 0
        first_call()
        options = dict(num_workers=1, collate_fn=collate, timeout=60, multiprocessing_context="fork")
        assert [(y.numpy() == expected).all() for y in torch.utils.data.DataLoader([0, 1], **options)] == [True] * 2
        """,
        **openmp,
    )


def test_workers_leave_the_place_that_openmp_bound_their_caller_to():
    if GNU_OPENMP is None or len(allowed := os.sched_getaffinity(0)) < 2:
        pytest.skip("it takes libgomp and two processors")
    run(
        f"""
        moeblas.MoELayer(make_recipe())(x)
        places = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
        assert sorted(map(sorted, places)) == [[processor] for processor in {sorted(allowed)[:2]}], places
        """,
        LD_PRELOAD=GNU_OPENMP,
        OMP_PROC_BIND="true",
    )


@pytest.mark.parametrize("call", ["layer(x)", "layer(x[:1])", "moeblas.quantize(weights, 'q4_k')"])
def test_exit_with_daemon_threads_inside_calls(call):
    run(f"""
        class SlowToGo:  # so that the threads ask for the GIL while the interpreter is ending
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def serve():
            while True:
                {call}
                served.release()

        layer, weights, served = moeblas.MoELayer(make_recipe()), normal(2048, 2048), threading.Semaphore(0)
        sys.modules["slow_to_go"] = SlowToGo()
        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        served.acquire()
    """)


def test_threads_that_cannot_start_leave_a_smaller_team():
    run("""
        resource.setrlimit(resource.RLIMIT_AS, (address_bytes() + (60 << 20),) * 2)
        assert (moeblas.MoELayer(make_recipe(), threads=1000)(x) == expected).all()
        assert 1 < thread_count() < 30
    """)


def test_ctrl_c_stops_a_quantization():
    run("""
        def interrupt(number, frame):
            moeblas.quantize(x, "q4_0")  # a handler may call the library
            raise KeyboardInterrupt

        # Overlapping experts, which stand for 2^31 weights. A call that went on would refuse the last of them.
        weights = np.lib.stride_tricks.as_strided(normal(2048 + 4095, 256), (4096, 2048, 256), (1024, 1024, 4))
        weights[-1, -1, -1] = np.nan
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            moeblas.quantize(weights, "q4_k")
        except KeyboardInterrupt as stop:
            assert stop.__context__ is None
        else:
            sys.exit("it was not interrupted")
        assert (moeblas.MoELayer(make_recipe())(x) == expected).all()
    """)


def test_the_workspace_is_bounded_and_goes_with_the_last_layer():
    run("""
        def grown():
            return (address_bytes() - before) >> 20

        wide = moeblas.Experts(up=normal(1, 32, 512), down=normal(1, 512, 32))
        layer = moeblas.MoELayer(moeblas.Recipe(wide, moeblas.Routing(1)), threads=1)
        x, ids = np.ones((65536, 512), np.float16), np.zeros((65536, 1), np.int32)
        before = address_bytes()
        layer(x, ids, out=x)
        assert 8 < grown() < 32, grown()  # all the tokens at once would take 256 MiB
        del layer
        assert grown() < 4, grown()
    """)
