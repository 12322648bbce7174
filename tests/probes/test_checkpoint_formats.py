"""Which checkpoints are found to be incomplete, or to be under way."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy
import pytest

from safelaunch_agent.probes import checkpoints


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("data.pkl", "x" * 500)
    return data.getvalue()


def safetensors():
    header = json.dumps(
        {"__metadata__": {}, "w": {"dtype": "U8", "data_offsets": [0, 400]}}
    ).encode()
    return len(header).to_bytes(8, "little") + header + bytes(400)


STEP = {
    "model.safetensors": safetensors(),
    "optimizer.pt": zipped(),
    "trainer_state.json": b'{"log": [{"a": 1.5e-3}, true]}',
}


def save(folder, files):
    """Each file is newer than all before it."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    for path in (*map(folder.joinpath, files), folder):
        save.moment += 1
        os.utime(path, ns=(save.moment, save.moment))


save.moment = 0


def look(folder, are_named=False, is_elastic=False):
    return checkpoints.Checkpoints([str(folder)], are_named, 0, is_elastic).look(600)


@pytest.mark.parametrize("name", STEP)
def test_a_file_that_ends_at_any_byte_is_found(tmp_path, name):
    save(tmp_path / "checkpoint-100", STEP)
    for length in range(4 * name.endswith(".pt"), len(STEP[name])):
        save(tmp_path / "checkpoint-150", STEP | {name: STEP[name][:length]})
        (torn,) = look(tmp_path).torn
        assert torn.path == str(tmp_path / "checkpoint-150")
        assert (torn.cut_off, torn.missing, torn.has_earlier) == ((name,), (), True)


@pytest.mark.parametrize("kept", range(len(STEP)))
def test_a_step_that_lacks_the_files_of_the_one_before_is_found(tmp_path, kept):
    save(tmp_path / "checkpoint-100", STEP)
    whole_at = save.moment - 1
    save(tmp_path / "checkpoint-150", dict(list(STEP.items())[:kept]))
    seen = look(tmp_path)
    assert [each.missing for each in seen.torn] == [tuple(STEP)[kept:]]
    assert seen.newest > seen.newest_whole == whole_at


def test_a_distributed_checkpoint_needs_its_metadata(tmp_path):
    save(tmp_path / "any name", {"__0_0.distcp": b"x"})
    (torn,) = look(tmp_path).torn
    assert (torn.missing, torn.has_earlier) == ((".metadata",), False)
    save(tmp_path / "any name", {".metadata": b"x"})
    assert look(tmp_path).torn == ()


@pytest.mark.parametrize(
    "layout",
    [
        {
            "step-1": STEP | {"rng_0.pth": b"x", "rng_1.pth": b"x"},
            "step-2": STEP | {"rng_0.pth": b"x"},
        },
        {"step-1": STEP, "step-2": STEP | {"eval.json": b"{}"}, "step-3": STEP},
        {"run1": STEP | {"final.pt": zipped()}, "run2": STEP},
        {"step-1": {"metrics.json": b'{"a": 1}\n{"a": 2}\n', "old.pt": b"\x80\x02", "done": b""}},
        {"step-1": {"a.json": b"{'a': 1}", "b.json": b"\xef\xbb\xbf{}", "c.json": b"done"}},
        {"step-1": {"__0_0.distcp": b"x", "__0.metadata": b"x"}},
    ],
    ids=["fewer ranks", "evaluated later", "another run", "formats", "no JSON", "own metadata"],
)
def test_a_whole_one_is_not(tmp_path, layout):
    for name, files in layout.items():
        save(tmp_path / name, files)
    assert look(tmp_path, are_named=True, is_elastic=True).torn == ()


def test_a_job_of_one_size_needs_every_ranks_file(tmp_path):
    for step, ranks in [(1, "01"), (2, "01"), (3, "0")]:
        files = {f"rank_{rank}.pt": zipped() for rank in ranks}
        save(tmp_path / f"iter_{step}", files | {f"loss_at_{step}.json": b"{}"})
    (torn,) = look(tmp_path).torn
    assert (torn.path, torn.missing) == (f"{tmp_path}/iter_3", ("rank_1.pt",))


@pytest.mark.parametrize(
    ("name", "content", "points"),
    [
        ("run/latest", "step_30", True),
        ("run/latest_checkpointed_iteration.txt", "30\r\n", True),
        ("last_checkpoint", "/anywhere/run/step_30/model.pt", True),
        ("run/current", Path("step_30"), True),
        ("last.ckpt", Path("run/step_30/model.pt"), True),
        ("run/latest", "step_20", False),
        ("run/latest", "step_300", False),
        ("run/best", Path("step_20"), False),
    ],
)
def test_one_that_a_pointer_names_stays_where_it_is(tmp_path, name, content, points):
    save(tmp_path / "run/step_20", {"model.pt": zipped()})
    save(tmp_path / "run/step_30", {"model.pt": b""})
    pointer = tmp_path / name
    (pointer.symlink_to if isinstance(content, Path) else pointer.write_text)(content)
    seen = look(tmp_path, are_named=True)
    (torn,) = seen.torn
    assert (torn.pointer, torn.can_be_set_aside) == (str(pointer) * points, not points)
    assert torn.last_whole == "step_20" and seen.newest_whole < torn.written


def test_a_link_into_a_skipped_folder_is_followed(tmp_path):
    save(tmp_path / ".store/run", {"model.pt": zipped()})
    (tmp_path / "out").symlink_to(".store/run")
    assert look(tmp_path).newest_whole


def test_files_that_count_only_by_a_links_name_are_found(tmp_path):
    save(tmp_path / "data/run", {"state": b"x"})
    (tmp_path / "checkpoints").symlink_to("data/run")
    assert look(tmp_path).newest_whole


def test_an_empty_pointer_is_torn_beside_checkpoints(tmp_path):
    save(tmp_path, {"latest": b""})
    assert look(tmp_path, are_named=True).torn == ()
    save(tmp_path / "global_step20", {"model.pt": zipped()})
    (torn,) = look(tmp_path, are_named=True).torn
    assert torn.path == torn.pointer == f"{tmp_path}/latest" and torn.last_whole == "global_step20"


@pytest.mark.parametrize(
    ("whole", "torn", "has_earlier"),
    [
        ("model_100.pt", "model_200.pt", True),
        ("epoch=0.ckpt", "epoch=1.ckpt", True),
        ("ckpt_rank0.pt", "ckpt_rank1.pt", False),
        ("ckpt_0.pt", "ckpt_1.pt", False),
        ("step1_rank1.pt", "step2_rank1.pt", False),
        ("epoch=1.ckpt", "last.ckpt", False),
    ],
)
def test_another_ranks_file_is_no_earlier_checkpoint(tmp_path, whole, torn, has_earlier):
    save(tmp_path, {whole: zipped(), torn: b""})
    assert [each.has_earlier for each in look(tmp_path).torn] == [has_earlier]


@pytest.mark.parametrize("root", ["", "ckpt_0512"])
def test_a_runs_folder_is_no_step(tmp_path, root):
    save(tmp_path / "ckpt_0511", {"m100.pt": zipped()})
    save(tmp_path / "ckpt_0512", {"m100.pt": zipped(), "m200.pt": b""})
    assert [each.path for each in look(tmp_path / root).torn] == [f"{tmp_path}/ckpt_0512/m200.pt"]


def test_the_other_files_of_its_step_go_with_it(tmp_path):
    save(tmp_path, dict.fromkeys(("model_1.pt", "optim_1.pt", "model_2.pt"), zipped()))
    save(tmp_path, {"optim_2.pt": b""})
    assert [each.companions for each in look(tmp_path).torn] == [(f"{tmp_path}/model_2.pt",)]


@pytest.mark.parametrize("array", [numpy.zeros((30, 4), "f2"), numpy.array(7), numpy.array(["a"])])
def test_an_array_is_whole_only_to_its_last_byte(tmp_path, array):
    numpy.save(file := tmp_path / "a.npy", array)
    assert look(tmp_path).torn == ()
    os.truncate(file, file.stat().st_size - 1)
    assert len(look(tmp_path).torn) == (array.dtype.kind != "U")


def test_a_pipe_is_not_opened(tmp_path):
    save(tmp_path / "step-1", STEP)
    os.mkfifo(tmp_path / "step-1/pipe.pt")
    assert look(tmp_path).torn == ()


def test_what_is_set_aside_is_kept_whole_and_not_found_again(tmp_path):
    save(tmp_path, {"model-1.pt": zipped()})
    save(tmp_path, {"model-2.pt": zipped()[:50], "tokenizer.bin": b"x"})
    (torn,) = look(tmp_path).torn
    assert torn.has_earlier
    assert checkpoints.set_aside(torn.path).read_bytes() == zipped()[:50]
    assert [each.name for each in tmp_path.rglob("*.pt")] == ["model-1.pt"]
    assert look(tmp_path, are_named=True).torn == ()


@pytest.mark.parametrize(
    ("name", "mode", "age", "is_named", "counts"),
    [
        ("last.pt", "wb", 0, False, True),
        ("checkpoint-5/.tmpAb3", "wb", 0, False, True),
        ("best.pth.tar", "wb", 0, False, True),
        ("../../tokens.bin", "wb", 0, True, False),
        ("weights", "wb", 0, True, True),
        ("weights", "wb", 0, False, False),
        ("train.bin", "rb", 0, False, False),
        ("train.bin", "r+b", 3600, False, False),
        ("losses.bin", "ab", 0, False, False),
        ("train.log", "wb", 0, True, False),
        ("log.txt", "wb", 0, True, False),
        ("log_rank0.txt", "wb", 0, True, False),
        ("logs/rank0.txt", "wb", 0, True, False),
        ("config3-log-loss.ckpt", "wb", 0, False, True),
        ("checkpoint.lock", "wb", 0, False, False),
    ],
)
def test_which_open_files_are_a_save(tmp_path, name, mode, age, is_named, counts):
    file = (tmp_path / "out/run" / name).resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    with open(file, mode):
        os.utime(file, (0, file.stat().st_mtime - age))
        found = checkpoints.being_written([os.getpid()], f"{tmp_path}/out" if is_named else None)
    assert found == (str(file),) * counts
