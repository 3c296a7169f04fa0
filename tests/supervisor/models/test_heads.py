import pytest

from tests.supervisor.models.samples import (
    refusal,
    resolve,
    write_gguf,
    write_head,
    write_projector,
)

HEADS = {
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
    "gemma4-assistant": "draft-mtp",
    "mtp": "draft-mtp",
}


@pytest.mark.parametrize(("kind", "spec_type"), HEADS.items())
def test_a_head_is_neither_served_nor_in_the_projectors_way(tmp_path, kind, spec_type):
    head, model = write_head(tmp_path / "a.gguf", kind), write_gguf(tmp_path / "z.gguf")
    projector = write_projector(tmp_path / "p.gguf")
    files = resolve(model_dir=tmp_path)
    assert (files.model.path, files.projector.path, files.draft) == (model, projector, None)
    assert "a draft head. Give it in SM_LLAMA_CPP_MODEL_DRAFT" in refusal(head)
    for settings in (
        {"spec_types": ("ngram-mod", spec_type)},
        {"draft": head},
        {"draft": tmp_path},
    ):
        for source in (tmp_path, model):
            draft = resolve(source, **settings).draft
            assert (draft.path, draft.head_type) == (head, spec_type)
    others = tuple(set(HEADS.values()) - {spec_type})
    assert resolve(tmp_path, spec_types=others).draft is None
    model.unlink()
    assert "a.gguf (draft head)" in refusal(tmp_path)


def test_a_model_with_mtp_layers_of_its_own_is_a_model(tmp_path):
    layers = {"qwen35.nextn_predict_layers": 1}
    tensors = ["blk.0.attn_q.weight", "blk.2.nextn.eh_proj.weight"]
    model = write_gguf(tmp_path / "mtp-tiny.gguf", "qwen35", layers, tensors)
    files = resolve(tmp_path, spec_types=("draft-mtp",))
    assert (files.model.path, files.draft) == (model, None)


def test_among_several_models_a_head_must_be_named(tmp_path, caplog):
    write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.gguf")
    head = write_head(tmp_path / "head.gguf", "eagle3")
    assert resolve(tmp_path, spec_types=("draft-eagle3",)).draft is None
    assert f"SM_LLAMA_CPP_MODEL_DRAFT={head}" in caplog.text


@pytest.fixture
def published(hub, tmp_path):
    model = write_gguf(tmp_path / "m.gguf")
    mtp, eagle = (write_head(tmp_path / f"{each}.gguf", each) for each in ("mtp", "eagle3"))
    heads = {f"mtp-m-{quant}.gguf": mtp for quant in ("BF16", "Q4_0", "Q4_K_S", "Q8_0")}
    heads |= {"eagle3-m-F16.gguf": eagle, "Q6_K/mtp-m-F32.gguf": mtp}
    models = ("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-Q8_0.gguf", "Q6_K/m-Q6_K.gguf")
    hub.publish("a/b", dict.fromkeys(models, model) | heads)
    hub.publish("a/heads", heads)
    return model


@pytest.mark.parametrize(
    ("source", "spec_type", "head"),
    [
        ("a/b", "draft-mtp", "mtp-m-Q4_0.gguf"),
        ("a/b:Q8_0", "draft-mtp", "mtp-m-Q8_0.gguf"),
        ("a/b:q4_k_s", "draft-mtp", "mtp-m-Q4_K_S.gguf"),
        ("a/b:Q6_K", "draft-mtp", "Q6_K/mtp-m-F32.gguf"),
        ("a/b:Q6_K", "draft-eagle3", "eagle3-m-F16.gguf"),
    ],
)
def test_the_hub_gives_the_nearest_head(hub, published, source, spec_type, head):
    assert resolve(source).draft is None and len(hub.downloads) == 1
    draft = resolve(source, spec_types=(spec_type,)).draft
    assert hub.downloads[1:] == [head] and draft.head_type == spec_type
    assert resolve(source, spec_types=(spec_type,), offline=True).draft == draft


@pytest.mark.parametrize(
    ("draft", "spec_types", "name"),
    [
        ("a/b:Q8_0", (), "m-Q8_0.gguf"),
        ("a/b:BF16", ("draft-mtp",), "mtp-m-BF16.gguf"),
        ("a/b", ("draft-eagle3",), "eagle3-m-F16.gguf"),
        ("a/heads:Q8_0", (), "mtp-m-Q8_0.gguf"),
        ("hf://a/heads/eagle3-m-F16.gguf", (), "eagle3-m-F16.gguf"),
    ],
)
def test_a_draft_repository_gives_a_head_or_its_model(hub, published, draft, spec_types, name):
    assert resolve(published, draft=draft, spec_types=spec_types).draft.path.name == name
    assert hub.downloads == [name]


def test_the_models_own_repository_is_named_for_its_head(published):
    assert resolve("a/b", draft="a/b:Q8_0").draft.path.name == "mtp-m-Q8_0.gguf"
    files = resolve("a/b", draft="a/b:Q8_0", spec_types=("draft-simple",))
    assert files.draft.path.name == "m-Q8_0.gguf"
