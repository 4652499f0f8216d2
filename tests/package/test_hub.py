"""Loading by a repository's name. The hub's client is replaced by one that copies from a local folder."""

import json
import shutil

import pytest

torch = pytest.importorskip("torch")
huggingface_hub = pytest.importorskip("huggingface_hub")

from moeblas.transformers import from_pretrained  # noqa: E402
from test_transformers import TOKENS, random_model  # noqa: E402

COMMIT = "c0" * 20


class Hub:
    def __init__(self, root):
        self.repository, self.snapshot, self.calls = root / "repository", root / COMMIT, []
        self.repository.mkdir()
        self.snapshot.mkdir()

    def snapshot_download(self, name, *, allow_patterns, ignore_patterns=None, **options):
        assert name == "maker/model"
        self.calls.append(options)
        for file in huggingface_hub.utils.filter_repo_objects(
            names_in(self.repository), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            link = self.snapshot / file
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(self.repository / file)
        return str(self.snapshot)


def names_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    made = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", made.snapshot_download)
    monkeypatch.chdir(tmp_path)
    return made


@pytest.mark.parametrize("layout", ["one file", "shards", "named file"])
def test_only_the_files_that_the_model_uses_are_fetched(hub, layout):
    folder = hub.repository
    random_model("olmoe").save_pretrained(folder, max_shard_size="1MB" if layout == "shards" else "1GB")
    if layout == "named file":
        (folder / "model.safetensors").rename(folder / "weights[1].safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "weights[1].safetensors"}
        (folder / "config.json").write_text(json.dumps(config))
    used, expected = names_in(folder), from_pretrained(folder)(TOKENS).logits
    (folder / "original").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "original/config.json"):
        (folder / name).write_text("another form of the model")

    model = from_pretrained("maker/model", revision="v2", token=False)
    assert torch.equal(model(TOKENS).logits, expected)
    assert names_in(hub.snapshot) == used
    assert [call["revision"] for call in hub.calls] == ["v2"] + [COMMIT] * (len(hub.calls) - 1)
    assert all(call["token"] is False for call in hub.calls)


def test_a_gguf_file_in_a_repository(hub, make_model):
    shutil.copy(make_model(), hub.repository / "small.gguf")
    (hub.repository / "large.gguf").write_text("another type")
    model = from_pretrained("maker/model", gguf_file="small.gguf")
    assert torch.equal(model(TOKENS).logits, from_pretrained(hub.repository, gguf_file="small.gguf")(TOKENS).logits)
    assert names_in(hub.snapshot) == {"small.gguf"}
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        from_pretrained("maker/model", gguf_file="absent.gguf")
    with pytest.raises(FileNotFoundError, match="no config.json: for a GGUF model, pass gguf_file"):
        from_pretrained("maker/model")


def test_one_part_of_a_split_gguf_model_brings_the_others(hub):
    parts = {f"Q4_0/model-0000{part}-of-00003.gguf" for part in (1, 2, 3)}
    (hub.repository / "Q4_0").mkdir()
    for name in (*parts, "Q4_0/model-00001-of-00002.gguf", "model-00001-of-00003.gguf"):
        (hub.repository / name).write_text("not a model at all")
    with pytest.raises(OSError, match="GGUF"):
        from_pretrained("maker/model", gguf_file=min(parts))
    assert names_in(hub.snapshot) == parts


def test_a_repository_without_safetensors(hub):
    random_model("olmoe").config.save_pretrained(hub.repository)
    with pytest.raises(FileNotFoundError, match="'maker/model' has no model.safetensors"):
        from_pretrained("maker/model")


def test_local_paths_never_reach_the_hub(hub, tmp_path, monkeypatch):
    for name in ("models/absent.gguf", "./maker", "absent", "maker/model/", "a/b/c", tmp_path / "absent"):
        with pytest.raises(FileNotFoundError):
            from_pretrained(name)
    random_model("olmoe").save_pretrained("maker/model")
    assert from_pretrained("maker/model").config.model_type == "olmoe"
    monkeypatch.chdir("maker/model")
    with pytest.raises(FileNotFoundError):
        from_pretrained("")
    assert not hub.calls
