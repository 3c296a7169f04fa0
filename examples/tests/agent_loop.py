"""Run a tool loop with the OpenAI Agents SDK, whole and streamed. Takes the gateway's URL."""

import asyncio
import sys
from typing import Literal

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

# The test's model is too small to think of a call, but it can copy one.
GO = {"role": "user", "content": "Go"}
CALL = {"type": "function_call", "name": "weather", "arguments": '{"city": "Paris"}'}


class Report(BaseModel):
    sky: Literal["sunny", "cloudy"]


async def run(model: agents.Model, *, stream: bool) -> None:
    asked: list[str] = []

    @agents.function_tool(is_enabled=lambda context, agent: not asked)
    def weather(city: Literal["Paris"]) -> str:
        asked.append(city)
        return "The sky is sunny."

    settings = agents.ModelSettings(
        temperature=0, max_tokens=60, tool_choice="weather", parallel_tool_calls=False
    )
    agent = agents.Agent(
        "forecaster", model=model, model_settings=settings, tools=[weather], output_type=Report
    )
    history = []
    for call_id in "ab":
        output = {"type": "function_call_output", "call_id": call_id, "output": "Ask again."}
        history += [GO, CALL | {"call_id": call_id}, output]
    if stream:
        result = agents.Runner.run_streamed(agent, [*history, GO])
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, [*history, GO])
    print(*asked, len(result.raw_responses), type(result.final_output).__name__)


async def main(url: str) -> None:
    agents.set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        for stream in (False, True):
            await run(agents.OpenAIResponsesModel("any", client), stream=stream)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
