"""Replies in OpenAI's Responses API and in Anthropic's Messages API.

In both, a reply is a list of blocks: a thought, a text, and each tool call. A stream opens a block,
sends its pieces, and closes it.
"""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, ClassVar

from llmlab.errors import InputError
from llmlab.parsing.parser import Delta
from llmlab.parsing.reply import ToolCall
from llmlab.prompts.apis import MESSAGES, RESPONSES, as_chat_request
from llmlab.records.run import Run
from llmlab.records.step import Step
from llmlab.server.http import Json
from llmlab.server.replies import ChatCompletion, finish_reason, run_of
from llmlab.server.worker import Task

THOUGHT, TEXT, CALL = "thought", "text", "call"


@dataclass
class Block:
    kind: str
    index: int
    text: str = ""  # for a call, its arguments
    call: ToolCall | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(16))


@dataclass
class InBlocks(ChatCompletion):
    """What the two have in common. Each writes the events at a block's start, pieces and end."""

    route: ClassVar[str]
    last_line: ClassVar[str] = ""
    blocks: list[Block] = field(default_factory=list)

    @classmethod
    def as_chat(cls, body: Json) -> Json:
        if body.get("n", body.get("n_cmpl", 1)) != 1:
            raise InputError(f"{cls.route} gives one reply. Leave out n.")
        return as_chat_request(body, cls.route)

    def whole(self, tasks: Sequence[Task]) -> Json:
        [task] = tasks
        parser = self._parser(task)
        for delta in (parser.feed(run_of(task).text), parser.finish()):
            list(self._add(delta))
        return self._final(task)

    def chunks(self, task: Task, step: Step, count: int) -> Iterator[Json]:
        yield from self._opening(task) if count == 1 else ()
        yield from self._add(self._parser(task).feed(step.text))

    def endings(self, task: Task) -> Iterator[Json]:
        yield from () if run_of(task).steps else self._opening(task)
        yield from self._add(self._parser(task).finish())
        yield from self._closes(self.blocks[-1]) if self.blocks else ()
        yield from self._closing(task)

    def _add(self, delta: Delta) -> Iterator[Json]:
        pieces = [(THOUGHT, delta.reasoning, None), (TEXT, delta.content, None)]
        calls = [
            (CALL, call.as_openai()["function"]["arguments"], call) for call in delta.tool_calls
        ]
        for kind, text, call in (piece for piece in (*pieces, *calls) if piece[1]):
            if call or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._closes(self.blocks[-1]) if self.blocks else ()
                self.blocks.append(Block(kind, len(self.blocks), call=call))
                yield from self._opens(self.blocks[-1])
            self.blocks[-1].text += text
            yield self._piece(self.blocks[-1], text)

    def _reason(self, task: Task) -> str:
        return finish_reason(run_of(task), self._parser(task).reply)

    def _opening(self, task: Task) -> Iterator[Json]:
        raise NotImplementedError

    def _opens(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _piece(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _closes(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _closing(self, task: Task) -> Iterator[Json]:
        raise NotImplementedError

    def _final(self, task: Task) -> Json:
        raise NotImplementedError


@dataclass
class Messages(InBlocks):
    route = MESSAGES

    def _opening(self, task: Task) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(task, [], 0)}

    def _opens(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._block(block),
        }

    def _piece(self, block: Block, text: str) -> Json:
        kind, name = {
            THOUGHT: ("thinking_delta", "thinking"),
            TEXT: ("text_delta", "text"),
            CALL: ("input_json_delta", "partial_json"),
        }[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, name: text},
        }

    def _closes(self, block: Block) -> Iterator[Json]:
        if block.kind == THOUGHT:  # clients wait for a signature, which only Anthropic can make
            delta = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _closing(self, task: Task) -> Iterator[Json]:
        usage = {"output_tokens": len(run_of(task).steps)}
        yield {"type": "message_delta", "delta": self._ending(task), "usage": usage}
        yield {"type": "message_stop"}

    def _final(self, task: Task) -> Json:
        blocks = list(map(self._block, self.blocks))
        return self._message(task, blocks, len(run_of(task).steps)) | self._ending(task)

    def _ending(self, task: Task) -> Json:
        names = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
        return {"stop_reason": names[self._reason(task)], "stop_sequence": run_of(task).stop.word}

    def _message(self, task: Task, content: list[Json], generated: int) -> Json:
        reused, length = task.sequence.reused, len(task.sequence.request.prompt.tokens)
        usage = {"cache_read_input_tokens": reused, "input_tokens": length - reused}
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.name}
        ending = {"stop_reason": None, "stop_sequence": None}
        return {**head, "content": content, **ending, "usage": usage | {"output_tokens": generated}}

    @staticmethod
    def _block(block: Block) -> Json:
        if call := block.call:
            return {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": json.loads(block.text or "{}"),
            }
        if block.kind == THOUGHT:
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}


@dataclass
class Responses(InBlocks):
    route = RESPONSES
    numbers: Iterator[int] = field(default_factory=count)
    _EVENTS: ClassVar = {
        THOUGHT: "reasoning_text",
        TEXT: "output_text",
        CALL: "function_call_arguments",
    }

    def _opening(self, task: Task) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress", []))

    def _opens(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        item |= {} if block.call else {"content": []}
        yield self._event("output_item.added", block, item=item)
        if block.kind == TEXT:
            yield self._event("content_part.added", block, part=self._part(block))

    def _piece(self, block: Block, text: str) -> Json:
        return self._event(f"{self._EVENTS[block.kind]}.delta", block, delta=text, logprobs=[])

    def _closes(self, block: Block) -> Iterator[Json]:
        whole = (
            {"arguments": block.text, "name": block.call.name}
            if block.call
            else {"text": block.text}
        )
        yield self._event(f"{self._EVENTS[block.kind]}.done", block, **whole, logprobs=[])
        if block.kind == TEXT:
            yield self._event("content_part.done", block, part=self._part(block))
        yield self._event("output_item.done", block, item=self._item(block))

    def _closing(self, task: Task) -> Iterator[Json]:
        yield self._event("completed", response=self._final(task))

    def _final(self, task: Task) -> Json:
        """As in llama-server, the status is "completed" even if a limit cut the reply."""
        cut = {"reason": "max_output_tokens"} if self._reason(task) == "length" else None
        response = self._response("completed", list(map(self._item, self.blocks)))
        return response | {"incomplete_details": cut, "usage": self._counts(run_of(task))}

    def _event(self, name: str, block: Block | None = None, /, **fields: Any) -> Json:
        place = (
            {"output_index": block.index, "content_index": 0, "item_id": block.id} if block else {}
        )
        return {
            "type": f"response.{name}",
            "sequence_number": next(self.numbers),
            **place,
            **fields,
        }

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {
            "id": self.id.replace("chatcmpl-", "resp_"),
            "object": "response",
            "model": self.name,
        }
        return {**head, "created_at": int(time.time()), "status": status, "output": output}

    def _item(self, block: Block, status: str = "completed") -> Json:
        item = {"id": block.id, "status": status}
        if call := block.call:
            own = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call", **own}
        if block.kind == THOUGHT:
            content = [{"type": "reasoning_text", "text": block.text}]
            return {
                **item,
                "type": "reasoning",
                "summary": [],
                "content": content,
                "encrypted_content": "",
            }
        return {**item, "type": "message", "role": "assistant", "content": [self._part(block)]}

    @staticmethod
    def _part(block: Block) -> Json:
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    @staticmethod
    def _counts(run: Run) -> Json:
        read, written = len(run.prompt.tokens), len(run.steps)
        counts = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return {**counts, "input_tokens_details": {"cached_tokens": run.cache.reused}}
