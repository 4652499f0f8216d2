"""`run` and `gemm` on ordinary input."""

import os
import stat
import subprocess
import tempfile

import numpy as np
import pytest

from support import COMMAND, Contents, moeblas, normal, row_errors

F32 = ("--activations", "f32")


def experts_by_numpy(contents, x, ids, weights):
    gate, up, down = (contents.values(f"blk.1.ffn_{part}_exps.weight") for part in ("gate", "up", "down"))
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if 0 <= expert < len(gate):
            g, u = gate[expert] @ x[token], up[expert] @ x[token]
            y[token] += weights[token, slot] * (down[expert] @ (g / (1 + np.exp(-g)) * u))
    return y


@pytest.mark.parametrize(("options", "tolerance"), [((), 2e-2), (F32, 2e-5), (("--borrow",), 2e-2)])
def test_a_layer_agrees_with_numpy(run, model, options, tolerance):
    contents, x = Contents(model), normal(33, 256)
    scores = np.exp(x @ contents.values("blk.1.ffn_gate_inp.weight").T)
    ids = np.argsort(-scores)[:, :2]
    weights = np.take_along_axis(scores, ids, axis=1)
    expected = experts_by_numpy(contents, x, ids, weights / weights.sum(axis=1, keepdims=True))
    y = run(model, x, *options)
    assert y.dtype == np.float32
    assert row_errors(y, expected).max() < tolerance


@pytest.mark.parametrize("dtype", ["i1", "<i2", "<i4", ">i4", "<i8", "u1", "<u2", "<u4", "<u8"])
def test_given_ids_take_the_routers_place(run, model, dtype):
    x, weights = normal(4, 256), normal(4, 2).astype(np.float64)
    ids = np.array([[0, 7], [3, 3], [-1, 2], [5, 8]])  # -1 and 8 are "not here"
    y = run(model, x, *F32, "--ids", ids.astype(dtype), "--weights", weights)
    assert row_errors(y, experts_by_numpy(Contents(model), x, ids, weights)).max() < 2e-5


def test_a_huge_id_does_not_wrap_around(run, model):
    y = run(model, normal(1, 256), "--ids", np.array([[2**32, 2**32 + 1]]), "--weights", np.ones((1, 2)))
    assert not y.any()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8", ">f2", ">f4", ">f8"])
def test_input_types_and_orders(run, model, dtype, order):
    x = normal(2, 3, 256).astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(run(model, x.astype(dtype, order=order)), run(model, x))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(run, model, tmp_path, version):
    x = normal(3, 256)
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    np.testing.assert_array_equal(run(model, tmp_path / "x.npy"), run(model, x))


@pytest.mark.parametrize("shape", [(256,), (1, 256), (2, 1, 3, 256), (0, 256), (3, 0, 256)])
def test_the_output_has_the_inputs_shape(run, model, shape):
    x = normal(*shape)
    y = run(model, x)
    assert y.shape == shape
    np.testing.assert_array_equal(y.reshape(-1, 256), run(model, x.reshape(-1, 256)))


def test_a_long_input_with_ids(run, model):
    x, weights = normal(9000, 256), normal(9000, 2)
    ids = np.random.default_rng(0).integers(0, 8, (9000, 2))
    some = [0, 4095, 4096, 8999]
    whole = run(model, x, "--ids", ids, "--weights", weights)
    np.testing.assert_array_equal(whole[some], run(model, x[some], "--ids", ids[some], "--weights", weights[some]))


def test_threads_do_not_change_the_result(run, model):
    x = normal(70, 256)
    np.testing.assert_array_equal(run(model, x, "--threads", 1), run(model, x, "--threads", 5))


def test_pipes_in_and_out(run, model, x_file, tmp_path):
    command = [COMMAND, "run", model, "--layer", "1", "--input", "/dev/stdin", "--output", "/dev/stdout"]
    piped = subprocess.run(command, input=x_file.read_bytes(), capture_output=True, check=True).stdout
    (tmp_path / "piped.npy").write_bytes(piped)
    np.testing.assert_array_equal(np.load(tmp_path / "piped.npy"), run(model, x_file))


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link"])
def test_standard_output_on_a_file_is_written_where_it_stands(run, model, x_file, tmp_path, name):
    (tmp_path / "link").symlink_to("/dev/stdout")
    command = [COMMAND, "run", model, "--layer", "1", "--input", x_file, "--output", name]
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"earlier")
        for _ in range(2):
            subprocess.run(command, stdout=file, cwd=tmp_path, check=True)
        file.write(b"later")
        file.seek(0)
        assert file.read(7) == b"earlier"
        np.testing.assert_array_equal([np.load(file), np.load(file)], [run(model, x_file)] * 2)
        assert file.read() == b"later"


def test_a_link_to_a_file_that_is_not_there_yet_stays(model, x_file, tmp_path):
    (tmp_path / "link.npy").symlink_to("target.npy")
    moeblas("run", model, "--layer", 0, "--input", x_file, "--output", tmp_path / "link.npy")
    assert (tmp_path / "link.npy").is_symlink()
    assert np.load(tmp_path / "target.npy").shape == (5, 256)


def test_paths_with_spaces_and_other_scripts(run, model, x_file, tmp_path):
    folder = tmp_path / "мои 模型 {0} %s"
    folder.mkdir()
    for name, target in {"نموذج 1.gguf": model, "entrée x.npy": x_file}.items():
        (folder / name).write_bytes(target.read_bytes())
    moeblas("run", "نموذج 1.gguf", "--layer", 1, "--input", "entrée x.npy", "--output", "出力 y.npy", cwd=folder)
    np.testing.assert_array_equal(np.load(folder / "出力 y.npy"), run(model, x_file))
    assert folder.name in moeblas("inspect", folder / "نموذج 1.gguf")


def test_an_old_output_is_replaced_through_its_link(model, x_file, tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    moeblas("run", model, "--layer", 0, "--input", x_file, "--output", link)
    assert link.is_symlink()
    assert np.load(target).shape == (5, 256)
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert sorted(os.listdir(tmp_path)) == ["link.npy", "target.npy", "x.npy"]


@pytest.mark.parametrize(("options", "tolerance"), [((), 1e-2), (F32, 1e-5)])
@pytest.mark.parametrize(("kind", "rows", "columns"), [("q4_0", 33, 96), ("q8_0", 1000, 32), ("f16", 50, 37)])
def test_gemm_needs_only_its_tensor(compute, tmp_path, kind, rows, columns, options, tolerance):
    contents, x = Contents(architecture="unheard-of"), normal(2, 9, columns)
    contents.set_tensor("w", normal(rows, columns, seed=1), kind)
    y = compute("gemm", contents.save(tmp_path / "w.gguf"), x, "--tensor", "w", *options)
    assert y.shape == (2, 9, rows)
    assert row_errors(y.ravel(), (x @ contents.values("w").T).ravel()) < tolerance


def test_gemm_on_one_expert(compute, model):
    name, x = "blk.0.ffn_up_exps.weight", normal(3, 256)
    y = compute("gemm", model, x, "--tensor", name, "--expert", 5, *F32)
    assert row_errors(y, x @ Contents(model).values(name)[5].T).max() < 1e-5
