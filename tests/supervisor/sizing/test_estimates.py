"""Sizing from llama-fit-params. Output for CUDA is constructed, and that for Vulkan recorded."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_supervisor.flags.options import Options
from llama_supervisor.models.types import ModelFiles
from llama_supervisor.sizing.estimate import HOST, MIB
from llama_supervisor.sizing.fit_params import estimate_models, read_estimate
from tests.supervisor.sizing.test_size import engine, layout, number, plans
from tests.supervisor.support import (
    GIB,
    GPU,
    OPTIONS,
    model,
    resolved_engine,
    settings,
    small_model,
)

# Each answer is for 65,536 tokens, first in one slot and then in four.
LLAMA_ON_ONE_GPU = (
    "CUDA0 4838 8192 258 \nHost 281 0 144 \n",
    "CUDA0 4838 8192 258 \nHost 281 0 48 \n",
)
LLAMA_ON_TWO_GPUS = (
    "CUDA0 2200 4352 200 \nCUDA1 2638 3840 258 \nHost 281 0 144 \n",
    "CUDA0 2200 4352 120 \nCUDA1 2638 3840 258 \nHost 281 0 48 \n",
)
REPACKED_LLAMA = ("Host 1120 8192 130 \n", "Host 1120 8192 126 \n")
WINDOWED = ("Host 40 1084 48 \n", "Host 40 1264 48 \n")  # This is recorded, for the test's Gemma 3.
GEMMA = model("gemma3", 42 * MIB, vocab_size=49152, **{"attention.sliding_window": 512})


def card(name="CUDA0", mib=81_000, description="NVIDIA A100"):
    return f"I   - {name} : {description} ({mib} MiB, {mib - 400} MiB free)\n"


def estimated(answers, arguments="", gpus="", main=None, **companions):
    main = main or model()
    estimate = read_estimate(main, *answers, 65_536, 512 if gpus else 256)
    return replace(engine(main, arguments, gpus, **companions), estimates=(estimate,))


def test_a_recorded_gpu_plan_matches_what_the_tool_says_of_that_layout():
    """conda-forge's b9222 printed all of this for SmolLM2-135M on Mesa's software Vulkan device."""
    device = "I   - Vulkan0 : llvmpipe (LLVM 15.0.6, 256 bits) (2048 MiB, 2048 MiB free)\n"
    answers = (
        "Vulkan0 136 1440 196 \nHost 28 0 130 \n",
        "Vulkan0 136 1440 97 \nHost 28 0 34 \n",
    )
    [made] = plans(estimated(answers, "-c 2048", device, small_model()))
    assert layout(made) == (8, 2048, False, None)
    assert made.gpu_memory["Vulkan0"] <= 2048 * MIB
    [made] = plans(estimated(answers, "-c 32768 -np 16", device, small_model()))
    parts = made.memory_parts["Vulkan0"]  # Asked about these flags, it printed "136 720 97".
    planned = [parts[name] // MIB for name in ("weights", "KV cache", "compute buffers")]
    assert planned == [136, 720, 97]


def test_two_answers_tell_a_slots_cost_from_a_tokens():
    footprint = read_estimate(GEMMA, *WINDOWED, 65_536, 256).devices[HOST]
    # Four layers keep every token, and twenty keep 768. Each takes 4 KiB for a token.
    assert (footprint.token, footprint.state) == (4 * 4096, 20 * 768 * 4096)


def test_what_the_tool_leaves_out_is_counted():
    projector = model("clip", GIB)
    [made] = plans(estimated(REPACKED_LLAMA, "-c 4096", projector=projector), gib=64)
    parts = made.memory_parts[HOST]
    assert parts["weights"] + parts["repacked weights"] == 5 * GIB
    assert parts["projector"] > GIB
    assert parts["cached prompts"] == number(made, "--cache-ram") * MIB > 0
    assert made.memory > 5 * GIB + 4000 * MIB + 8 * GIB + parts["projector"]


def test_file_pages_that_can_be_dropped_do_not_shorten_the_context(caplog):
    [made] = plans(estimated(REPACKED_LLAMA), gib=8)
    assert made.context > 12_000
    assert "may need about" not in caplog.text


@pytest.mark.parametrize("gib", [2, 4, 64])
def test_checkpoints_are_bounded_and_counted(gib):
    [made] = plans(estimated(WINDOWED, main=GEMMA), gib=gib)
    count = made.slots * number(made, "--ctx-checkpoints")
    assert made.memory_parts[HOST]["context checkpoints"] == count * 20 * 512 * 4096
    assert made.memory < (gib - 0.5) * GIB


def test_the_users_checkpoints_cost_slots():
    [few], [many] = (
        plans(estimated(WINDOWED, f"-c 4096 -ctxcp {count}", main=GEMMA), gib=4)
        for count in (2, 32)
    )
    assert (few.slots, many.slots) == (8, 2)


def test_an_older_engines_prompt_cache_is_counted_with_the_prompt_that_exceeds_it():
    older = Options(option for option in OPTIONS if option.flag != "--kv-unified-per-slot")

    def cache(gib):
        flags = replace(settings("-c", "8192"), options=older)
        [made] = plans(resolved_engine(flags, ModelFiles(model()), options=older), gib=gib)
        return number(made, "--cache-ram") * MIB, made.memory_parts[HOST].get("cached prompts", 0)

    size, counted = cache(64)
    assert counted == size + GIB
    assert cache(8) == (0, 0)


@pytest.mark.parametrize(
    ("mib", "arguments", "expected"),
    [
        (81_000, "-c 1024", (64, 1024, True, 32768)),
        (22_478, "-c 4096", (64, 4096, True, 32768)),
        (180_000, "-c 10240", (128, 10240, False, None)),
        (81_000, "-c 16384", (32, 16384, False, None)),
        (22_478, "-c 32768", (64, 32768, True, 65536)),
        (81_000, "", (64, 131072, True, 262144)),
    ],
)
def test_slots_follow_from_the_gpus_memory(mib, arguments, expected):
    [made] = plans(estimated(LLAMA_ON_ONE_GPU, arguments, card(mib=mib)), gib=16)
    assert layout(made) == expected
    assert made.memory_parts[HOST]["weights"] == 281 * MIB


@pytest.mark.parametrize(
    ("trained", "expected"), [(8192, (64, 8192, True, 32768)), (32768, (64, 32768, True, 262144))]
)
def test_a_long_trained_context_does_not_cost_a_gpu_its_slots(trained, expected):
    [made] = plans(estimated(LLAMA_ON_ONE_GPU, "", card(), model(context_length=trained)))
    assert layout(made) == expected


def test_a_long_trained_context_does_not_cost_short_chats_further_passes():
    """This card has room for 32 separate caches of that length."""
    [made] = plans(estimated(LLAMA_ON_ONE_GPU, "", card(mib=81_000), model(context_length=16384)))
    assert layout(made) == (64, 16384, True, 131072)


@given(st.integers(7200, 200_000), st.sampled_from(["", "-c 512", "-c 4096"]))
def test_slots_never_push_layers_off_a_gpu(mib, arguments):
    [made] = plans(estimated(LLAMA_ON_ONE_GPU, arguments, card(mib=mib)))
    # The engine moves layers once less than 1,024 MiB would stay free.
    assert 4838 + number(made, "--ctx-size") / 8 + 258 + 1024 <= mib - 400


def test_what_does_not_fit_on_the_gpu_counts_on_the_host(caplog):
    [made] = plans(estimated(LLAMA_ON_ONE_GPU, "", card(mib=4400)))
    assert layout(made) == (4, 4096, True, None)
    assert made.gpu_memory == {"CUDA0": 4000 * MIB}
    assert made.memory_parts[HOST]["layers that do not fit on a GPU"] > 2 * GIB
    assert "some layers run on the CPU" in caplog.text


def test_the_fuller_of_two_gpus_decides():
    [made] = plans(estimated(LLAMA_ON_TWO_GPUS, "-c 4096", card() + card("CUDA1", 6000)))
    assert layout(made) == (64, 4096, True, 16384)


def test_engines_on_one_gpu_have_one_budget():
    chat = estimated(LLAMA_ON_ONE_GPU, "", GPU + GPU.replace("CUDA0", "Vulkan0"))
    both = plans(chat, chat)
    assert 20_000 * MIB < sum(each.gpu_memory["CUDA0"] for each in both) <= 22_290 * MIB
    assert all(list(each.gpu_memory) == ["CUDA0"] for each in both)
    [later] = plans(chat, promised={"CUDA0": 12_000 * MIB})
    assert later.gpu_memory["CUDA0"] <= 10_478 * MIB


def test_an_engine_that_fills_the_gpu_leaves_the_others_share():
    chat = estimated(LLAMA_ON_ONE_GPU, "", card(mib=10_400))
    first, second = plans(chat, chat)
    assert number(first, "--fit-target") == 1024 + second.gpu_memory["CUDA0"] // MIB


def test_an_integrated_gpu_takes_the_hosts_memory():
    answers = [each.replace("CUDA0", "Vulkan0") for each in LLAMA_ON_ONE_GPU]
    [made] = plans(estimated(answers, "", card("Vulkan0", 48_000, "AMD Radeon Graphics")), gib=10)
    assert 5 * GIB + made.context * (128 << 10) < made.memory < 9.5 * GIB


@pytest.fixture
def ask(tmp_path):
    """Estimate with a stand-in for the tool. Return the estimates, and the tool's runs so far."""
    tool, runs = tmp_path / "llama-fit-params", tmp_path / "runs"
    for name in ("main", "draft"):
        (tmp_path / name).touch()

    def run(script, arguments="", draft=None, gpus="", main=None):
        text = f'#!/bin/sh\necho "$*" >> {runs}\n{script}\n'
        if not tool.exists() or tool.read_text() != text:
            tool.write_text(text)
            tool.chmod(0o755)
        draft = draft and replace(draft, path=tmp_path / "draft")
        made = engine(
            replace(main or model(), path=tmp_path / "main"), arguments, gpus, draft=draft
        )
        made = replace(made, binary=replace(made.binary, path=tmp_path / "llama-server"))
        return estimate_models(made), runs.read_text().splitlines()

    return run


def test_answers_are_cached_until_the_model_or_a_flag_changes(ask, tmp_path):
    script = "echo Host 5120 8192 100"
    assert ask(script, "-c 512") == ask(script, "--temp 0.5 -c 4096 -np 2")
    runs = ask(script, "-c 512 -ctk q8_0")[1]
    assert ["--cache-type-k q8_0" in run for run in runs] == [False, False, True, True]
    (tmp_path / "main").write_text("another model")
    assert len(ask(script, "-c 512")[1]) == 6


def test_a_tool_that_fails_leaves_the_headers_estimate_and_says_why(ask, caplog):
    [estimate], runs = ask("echo out of luck >&2; exit 3")
    assert estimate.devices[HOST].token == 128 << 10
    assert "status 3, and said: out of luck" in caplog.text
    assert len(ask("echo out of luck >&2; exit 3")[1]) == 2 * len(runs)


def test_an_answer_about_an_unlisted_device_is_not_trusted(ask, caplog):
    [estimate], _ = ask("echo 'Meta() 5000 8192 100'; echo Host 120 0 10")
    assert list(estimate.devices) == [HOST]
    assert "free memory of Meta() is not known" in caplog.text


def test_a_gpu_that_refuses_a_long_cache_is_asked_about_a_short_one(ask):
    [estimate], _ = ask('case "$*" in *"size 8192"*) echo Host 5120 512 100;; esac')
    assert estimate.devices[HOST].token == 64 << 10


@pytest.mark.parametrize(("answer", "weights"), [("echo Host 1000 64 9", 1000), ("exit 1", 1024)])
def test_a_draft_is_estimated_even_if_it_cannot_be_loaded_alone(ask, answer, weights):
    script = f'case "$2" in */draft) {answer};; *) echo Host 5120 8192 100;; esac'
    estimates, _ = ask(script, draft=model("eagle3", GIB))
    [made] = plans(replace(engine(model(), "-c 4096"), estimates=estimates))
    assert made.memory_parts[HOST]["draft model's weights"] == weights * MIB
    assert made.memory_parts[HOST]["draft model's KV cache"] > 0


@pytest.mark.parametrize(
    ("device", "split", "shares"),
    [("Meta(CUDA0,CUDA1)", "", [2400, 2400]), ("Meta()", "-ts 3,1", [3600, 1200])],
)
def test_a_split_by_tensors_is_sized_for_each_card(ask, device, split, shares):
    script = f"echo '{device} 4800 8192 100'; echo Host 320 0 10"
    [estimate], _ = ask(script, f"-c 4096 -sm tensor {split}", gpus=card() + card("CUDA1"))
    assert [estimate.devices[name].weights // MIB for name in ("CUDA0", "CUDA1")] == shares
    assert sum(each.token for each in estimate.devices.values()) == 128 << 10


@pytest.mark.parametrize(("flag", "drafted"), [("", 3), ("--spec-draft-n-max 16", 16)])
def test_a_models_own_mtp_layers_are_counted(ask, flag, drafted):
    script = 'case "$*" in *"parallel 1") echo Host 4960 2098 90;; *) echo Host 4960 2248 90;; esac'
    main = model("qwen35", nextn_predict_layers=1, **{"ssm.state_size": 128})
    arguments = f"-c 4096 --spec-type draft-mtp {flag}"
    estimates, _ = ask(script, arguments, main=main)
    [made] = plans(replace(engine(main, arguments), estimates=estimates))
    parts = made.memory_parts[HOST]
    assert made.slots == 4
    assert parts["states for drafted tokens"] == 4 * drafted * 50 * MIB
    assert parts["draft model's KV cache"] == 4 * 4096 * 4096
    assert parts["weights"] + parts["draft model's weights"] == 5 * GIB
