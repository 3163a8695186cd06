"""Per-request output processing: detokenization, stop conditions, usage and latency metrics."""

import time

from disagg.common.metrics import GatewayMetrics
from disagg.gateway import tracing
from disagg.gateway.chat.reply_parser import ReplyParser
from disagg.gateway.chat.reply_text import ReplyText
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb
from disagg.v1.worker_pb2 import DecodeEvent, Job


class Completion:
    """A request's output so far. Tokens are appended to `job`, so any worker can resume it."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        job: Job,
        tokenizer: Tokenizer | None,
        metrics: GatewayMetrics,
        arrived: float,
        tokenize_seconds: float,
        parser: ReplyParser | None = None,
    ) -> None:
        self.job, self.usage = job, pb.Usage(prompt_tokens=job.prompt_length)
        self._metrics, self.arrived = metrics, arrived
        stops, self._stop_tokens = request.stopping.stop, set(job.stop_tokens)
        self._text = tokenizer and ReplyText(tokenizer, job.tokens, stops, parser)
        self._seconds = {"tokenize": tokenize_seconds, "prefill": 0.0, "transfer": 0.0}
        self._first_token_at = self._last_token_at = 0.0
        self.finish: pb.FinishReason | None = None
        tracing.follow(self)

    def accept(self, event: DecodeEvent) -> pb.GenerateResponse:
        if not self.usage.completion_tokens:
            self._seconds["prefill"] = event.prefill_seconds
            self.usage.cached_tokens = event.cached_tokens
        self._seconds["transfer"] += event.transfer_seconds
        if event.transferred_tokens:  # they end just before the newest token
            kept = len(self.job.tokens) - 1 - event.transferred_tokens
            moved = self.job.prompt_length - kept
            self.usage.transferred_tokens = max(self.usage.transferred_tokens, moved)

        response, finish, text = pb.GenerateResponse(), event.finish, self._text
        if not self.usage.completion_tokens:
            response.prompt_usage.prompt_tokens = self.usage.prompt_tokens
            response.prompt_usage.cached_tokens = self.usage.cached_tokens
        if event.HasField("prompt_logprobs"):
            response.prompt_logprobs.CopyFrom(event.prompt_logprobs)
            response.prompt_logprobs.token_ids.extend(self.job.tokens)
        for token in event.token_ids:
            response.token_ids.append(token)
            if text and token not in self._stop_tokens:
                count = self.usage.completion_tokens + len(response.token_ids)
                text.push(token, may_stop=count > self.job.min_tokens)
                if text.ended:
                    break
        response.logprobs.extend(event.logprobs[: len(response.token_ids)])
        self._count(response)
        if text and (finish or text.ended):
            text.flush(cut=finish == pb.FINISH_REASON_LENGTH)
            finish = pb.FINISH_REASON_STOP if text.ended else finish
            self.usage.reasoning_tokens = text.reasoning_tokens
        if text:
            text.write(response)
        if finish:
            response.finish.CopyFrom(self._finish(finish))
            response.finish.stop_string = text.stop_string if text else ""
        return response

    def count_migration(self) -> None:
        self.usage.migrations += 1
        self._metrics.migrations.inc()
        tracing.add_event("worker lost")

    def stage_seconds(self) -> dict[str, float]:
        """The time so far. Workers time prefill and transfer; queue is the rest of the time to
        first token, and decode the rest of the time after it, so the stages add up."""
        now, seconds = time.perf_counter(), dict(self._seconds)
        first_token_at = self._first_token_at or now
        before, after = first_token_at - self.arrived - seconds["tokenize"], now - first_token_at
        seconds["prefill"] = min(seconds["prefill"], before)
        seconds["transfer"] = min(seconds["transfer"], after)
        seconds |= {"queue": before - seconds["prefill"], "decode": after - seconds["transfer"]}
        return seconds

    def due_finish(self) -> pb.FinishReason | None:
        """The finish reason if the last token has arrived: a worker may die before it sends one."""
        if self.usage.completion_tokens and self.job.tokens[-1] in self._stop_tokens:
            return pb.FINISH_REASON_STOP
        return (
            pb.FINISH_REASON_LENGTH if self.usage.completion_tokens == self.job.max_tokens else None
        )

    def _count(self, response: pb.GenerateResponse) -> None:
        count, now = len(response.token_ids), time.perf_counter()
        if not count:
            return
        gaps = count
        if not self.usage.completion_tokens:
            self._metrics.first_token.observe(now - self.arrived)
            self._first_token_at = self._last_token_at = now
            gaps -= 1
        for _ in range(gaps):
            self._metrics.inter_token.observe((now - self._last_token_at) / gaps)
        self._last_token_at = now
        self.job.tokens.extend(response.token_ids)
        self.usage.completion_tokens += count
        self._metrics.generated_tokens.inc(count)

    def _finish(self, reason: pb.FinishReason) -> pb.Finish:
        self.finish, seconds, metrics = reason, self.stage_seconds(), self._metrics
        for stage, value in seconds.items():
            metrics.stages.labels(stage).observe(value)
        metrics.request.observe(sum(seconds.values()))
        cached = self.usage.cached_tokens
        source = "transferred" if self.usage.transferred_tokens else "local"
        metrics.prompt_tokens.labels(source).inc(self.usage.prompt_tokens - cached)
        metrics.prompt_tokens.labels("cached").inc(cached)
        return pb.Finish(reason=reason, usage=self.usage, stage_seconds=seconds)
