import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.planning.budget import Budget
from llama_supervisor.flags.sources import without_sources
from llama_supervisor.machine import Machine
from llama_supervisor.models.types import Kind, ModelFiles
from llama_supervisor.sizing.estimate import token_bytes
from llama_supervisor.sizing.size import plan_engines
from tests.supervisor.support import (
    GIB,
    GPU,
    encoder,
    model,
    resolved_engine,
    settings,
    small_model,
)


def engine(main, arguments="", gpus="", **companions):
    files = ModelFiles(main, **companions)
    return resolved_engine(without_sources(settings(*arguments.split()), files), files, gpus)


def replica_plans(*engines, gib=24, cores=8, commands=0, dedicated=True, promised=None):
    machine = Machine(cores, "", int(gib * GIB), "", dedicated, installed=512 * GIB)
    available = Budget(machine.memory).available - commands * GIB // 2
    sockets = ["s"] * len(engines)
    return plan_engines(engines, sockets, machine, available, "/prompts", promised or {})


def plans(*engines, **machine):
    return [only for [only] in replica_plans(*engines, **machine)]


def plan(main, arguments="", gib=24, **more):
    return plans(engine(main, arguments, **more), gib=gib)[0]


def number(plan, flag):
    return next((int(c.values[0]) for c in plan.choices if c.flag == flag), None)


def layout(plan):
    return plan.slots, plan.context, plan.shared_cache, plan.cache_tokens


def test_the_kv_cache_follows_the_header_and_its_type():
    assert token_bytes(model(), settings()) == 128 << 10
    assert token_bytes(model(), settings("-ctk", "q8_0")) == 98 << 10


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-c 4096", (16, 4096, False, None)),
        ("-c 1000", (16, 1024, False, None)),
        ("", (8, 8192, False, None)),
        # The engine's own meaning:
        ("-c 2048 -np 4", (4, 512, False, None)),
        ("-c 2048 -np 4 -kvu", (4, 2048, True, None)),
        ("-c 2048 -np -1", (4, 2048, True, None)),
        ("-c 2048 -kvu", (4, 2048, True, None)),
        ("-c 2048 --no-kv-unified", (4, 2048, True, None)),
        ("-c 32768 -kvu", (4, 8192, True, 32768)),
        ("-np 8 -kvu --kv-unified-per-slot 1024", (8, 1024, True, 8192)),
        ("-np 2", (2, None, False, None)),
    ],
)
def test_layout(arguments, expected):
    assert layout(plan(small_model(), arguments)) == expected


@pytest.mark.parametrize(
    ("gib", "expected"),
    [
        (24, (16, 4096, False, None)),
        (13.5, (8, 4096, False, None)),  # There is room for 14.
        (8.5, (4, 4096, False, None)),
        (7.5, (16, 4096, True, 8192)),
        (6.5, (16, 4096, True, None)),
    ],
)
def test_slots_come_in_powers_of_two_and_then_share_a_cache(gib, expected):
    assert layout(plan(model(), "-c 4096", gib=gib)) == expected


def test_on_a_shared_machine_only_cheap_slots_get_a_cache_each():
    [large] = plans(engine(model(), "-c 8192"), gib=64, dedicated=False)
    [small] = plans(engine(small_model(), "-c 4096"), gib=64, dedicated=False)
    assert (layout(large), layout(small)) == ((16, 8192, True, None), (16, 4096, False, None))
    assert large.memory < 8 * GIB


def test_a_long_default_context_is_kept_whole_and_never_multiplied():
    assert layout(plan(model(), gib=512)) == (16, 131072, True, None)


@pytest.mark.parametrize("arguments", ["", "-np 2", "-kvu"])
def test_a_default_context_shrinks_to_the_container(arguments):
    assert 8192 < number(plan(model(), arguments, gib=8), "--ctx-size") * (128 << 10) < 2.5 * GIB


def test_the_users_context_never_shrinks_and_the_shortfall_is_reported(caplog):
    asked = engine(model(), "-c 131072")
    assert plans(asked, gib=8)[0].context == 131072
    assert 13 << 10 < int(re.search(r"about (\d+) MiB more", caplog.text)[1]) < 14 << 10


def test_a_plan_says_how_much_memory_it_was_promised():
    made = plan(model(), "-c 4096", gib=24)
    counted = 5 * GIB + 16 * 4096 * (128 << 10) + (number(made, "--cache-ram") << 20)
    assert counted < made.memory < counted + GIB // 2
    assert plan(small_model(), "-c 1024", gib=512).memory < 2.25 * GIB


@given(st.floats(6.5, 600), st.sampled_from(["", "-c 512", "-c 4096"]), st.booleans())
def test_what_we_choose_fits(gib, arguments, dedicated):
    [made] = plans(engine(model(), arguments), gib=gib, dedicated=dedicated)
    cache = number(made, "--ctx-size") * (128 << 10) + (number(made, "--cache-ram") << 20)
    assert 5 * GIB + cache < made.memory <= Budget(int(gib * GIB)).available
    assert made.slots in (1, 2, 4, 8, 16)


def test_kserves_two_gibibytes():
    made = plan(small_model(), "-c 2048", gib=2)
    assert layout(made) == (16, 2048, False, None)
    used = (138 + 96 + 720 + number(made, "--cache-ram")) << 20
    assert 1 * GIB < used < 1.4 * GIB  # the gateway's bodies may take half a GiB


@pytest.mark.parametrize(
    "unknown",
    [
        engine(model(), "-c 4096", gpus=GPU),
        engine(model("mamba"), "-c 4096"),
        engine(model("gemma3"), "-c 4096"),
        engine(model(), "-c 4096", draft=model("mamba", size=1)),
        engine(model(), "-c 4096 --override-kv llama.block_count=int:64"),
    ],
)
def test_what_cannot_be_estimated_keeps_the_engines_layout(unknown, caplog):
    [made] = plans(unknown, gib=512)
    assert "could not be sized" in caplog.text
    assert (number(made, "--ctx-size"), number(made, "--parallel")) == (4096, None)
    assert made.shared_cache


def test_an_engine_that_sizes_itself_is_told_which_memory_is_not_its_own():
    made = plan(model("gemma3"), gib=16)
    allowed = 512 * GIB - (number(made, "--fit-target") << 20)
    assert 8 * GIB < allowed < made.memory < 15 * GIB
    assert made.context is None


def test_a_stretched_context_is_left_to_the_engine():
    assert number(plan(small_model(), "--rope-scaling yarn"), "--ctx-size") is None


def test_a_draft_is_used_and_keeps_batches_small():
    made = plan(model(), "-c 4096", gib=64, draft=small_model())
    assert (made.slots, made.saves_prompts) == (4, False)
    assert "draft-simple" in made.launch.argv
    assert "draft-simple" not in plan(model(), draft=model("dflash", size=1)).launch.argv


def test_adapters_switch_the_prompt_cache_off_unless_the_user_wants_it():
    assert number(plan(small_model(), "--lora a"), "--cache-ram") == 0
    assert number(plan(small_model(), "--lora a --cache-ram 64"), "--cache-ram") == 64


@pytest.mark.parametrize(
    ("arguments", "connections", "threads"),
    [
        ("", 48, 52),
        ("--threads-http 8", 7, 8),
        ("--threads-http 99", 48, 99),
        ("--threads-http -1", 48, 52),
        ("--threads-http 1", 1, 1),
    ],
)
def test_http_threads_stay_above_the_connections(arguments, connections, threads):
    made = plan(small_model(), f"-c 512 {arguments}")
    assert (made.connections, number(made, "--threads-http")) == (connections, threads)


@pytest.mark.parametrize(
    ("main", "arguments", "flag", "modes"),
    [
        (encoder(), "", "--embedding", (True, False)),
        (encoder(kind=Kind.RERANKER), "", "--rerank", (False, True)),
        (encoder(kind=Kind.RERANKER), "--embeddings", "--rerank", (False, True)),
        (encoder(), "--pooling rank", "--embedding", (False, True)),
    ],
)
def test_an_encoder_gets_its_mode_and_a_batch_for_its_longest_input(main, arguments, flag, modes):
    made = plan(main, arguments)
    assert any(word.startswith(flag) for word in made.launch.argv)
    assert (made.embeds, made.reranks) == modes
    assert number(made, "--ubatch-size") == number(made, "--batch-size") == 8192
    assert not made.shared_cache


def test_the_batch_follows_memory_and_the_user():
    assert 512 < number(plan(encoder(), gib=2), "--ubatch-size") < 8192
    assert number(plan(encoder(), "-ub 64"), "--ubatch-size") == 64
    assert number(plan(encoder(), "-b 1024"), "--ubatch-size") == 1024
    assert number(plan(encoder(), "-c 1024"), "--ubatch-size") == 1024


@pytest.mark.parametrize(
    ("arguments", "slots", "context"),
    [("-c 512", 16, 512), ("-c 1024", 4, 1024), ("-c 512 -np 2", 2, 256)],
)
def test_only_an_encoder_with_a_small_batch_gets_more_slots(arguments, slots, context):
    assert layout(plan(encoder(), arguments))[:3] == (slots, context, False)


def test_last_token_pooling_needs_no_larger_batch():
    assert (
        number(plan(model("qwen3", kind=Kind.EMBEDDING, pooling_type=3)), "--ubatch-size") is None
    )


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [("gemma4v", "", 1120), ("gemma4v", "--image-max-tokens 1500", 1500), ("idefics3", "", None)],
)
def test_an_image_that_cannot_be_split_fits_one_batch(kind, arguments, expected):
    projector = replace(model(size=GIB), metadata={"clip.vision.projector_type": kind})
    made = plan(model("gemma4"), arguments, projector=projector)
    assert number(made, "--ubatch-size") == expected


@pytest.mark.parametrize("hears", [False, True])
def test_an_engine_that_transcribes_uses_its_cache_only_when_asked(hears):
    projector = replace(model(size=GIB), metadata={"clip.has_audio_encoder": hears})
    made = plan(small_model(), projector=projector)
    assert made.caches_if_asked == ("--no-cache-prompt" in made.launch.argv) == hears


def test_backends_leave_room_for_each_other():
    chat = engine(small_model(), "-c 2048")
    [alone] = plans(chat, gib=2)
    [beside_command] = plans(chat, gib=2, commands=1)
    both = plans(chat, chat, gib=2)
    assert alone.slots > beside_command.slots >= 4
    cache = sum(number(each, "--ctx-size") * 23040 for each in both)
    cache += sum(number(each, "--cache-ram") << 20 for each in both)
    assert cache < sum(each.memory for each in both) <= Budget(2 * GIB).available


def test_a_small_backend_gives_back_what_it_does_not_need():
    first, _ = plans(engine(model()), engine(encoder(512)), gib=24)
    assert first.context > 120_000


@pytest.mark.parametrize(
    ("cores", "arguments", "expected"), [(8, "", [7, 1]), (1, "", [1, 1]), (8, "-t 3", [5, 3])]
)
def test_engines_divide_the_cores(cores, arguments, expected):
    made = plans(engine(model()), engine(encoder(), arguments), cores=cores)
    assert [number(each, "--threads") for each in made] == expected


@pytest.mark.parametrize(
    ("main", "arguments", "saves", "places"),
    [
        (small_model(), "", True, True),
        (small_model(), "--lora a", True, False),
        (small_model(), "--slot-save-path /mine", False, False),
        (small_model(), "--slot-prompt-similarity 0.5", False, False),
        (small_model(), "--cache-ram 0", False, False),
        (small_model(), "--no-cache-prompt", False, True),
        (small_model(), "--swa-full", False, True),
        (small_model(), "--spec-type draft-mtp", False, True),
        (small_model(), "--spec-type ngram-simple", True, True),
        (encoder(), "", False, False),
    ],
)
def test_prompts_are_saved_unless_the_user_manages_them(main, arguments, saves, places):
    made = plan(main, f"-c 2048 {arguments}")
    assert (made.saves_prompts, made.places_requests) == (saves, places)
    assert ("/prompts" in made.launch.argv) == saves
    assert ("--no-cache-idle-slots" in made.launch.argv) == saves
    sharing = plan(main, f"-c 2048 -np 4 --kv-unified {arguments}")
    assert sharing.places_requests == (places and saves)


@pytest.mark.parametrize(
    ("arguments", "more", "batch"),
    [
        ("", {}, 256),
        ("-b 1024", {}, 1024),
        ("", {"gpus": GPU}, None),
        ("--spec-type ngram-mod", {}, None),
    ],
)
def test_a_cpu_prefills_in_short_batches(arguments, more, batch):
    assert number(plan(small_model(), arguments, **more), "--batch-size") == batch
