from disagg.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("pages", "pages_in_use", "slots", "slots_in_use", "requests_waiting", "queued_tokens", "step_seconds", "draining", "requests_open")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGES_IN_USE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_WAITING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_OPEN_FIELD_NUMBER: _ClassVar[int]
    pages: int
    pages_in_use: int
    slots: int
    slots_in_use: int
    requests_waiting: int
    queued_tokens: int
    step_seconds: float
    draining: bool
    requests_open: int
    def __init__(self, pages: _Optional[int] = ..., pages_in_use: _Optional[int] = ..., slots: _Optional[int] = ..., slots_in_use: _Optional[int] = ..., requests_waiting: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., step_seconds: _Optional[float] = ..., draining: _Optional[bool] = ..., requests_open: _Optional[int] = ...) -> None: ...

class GetMetricsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerMetrics(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("request_id", "tokens", "prompt_length", "max_tokens", "sampling", "stop_tokens", "logprobs")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_tokens: int
    sampling: _inference_pb2.Sampling
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    def __init__(self, request_id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[_inference_pb2.Sampling, _Mapping]] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("job", "prefill_address", "spare_prefill_address", "accepted_before")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SPARE_PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    job: Job
    prefill_address: str
    spare_prefill_address: str
    accepted_before: bool
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., prefill_address: _Optional[str] = ..., spare_prefill_address: _Optional[str] = ..., accepted_before: _Optional[bool] = ...) -> None: ...

class DecodeEvent(_message.Message):
    __slots__ = ("token_ids", "logprobs", "finish", "prefill_seconds", "transfer_seconds", "transferred_tokens")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    finish: _inference_pb2.FinishReason
    prefill_seconds: float
    transfer_seconds: float
    transferred_tokens: int
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., finish: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., prefill_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., transferred_tokens: _Optional[int] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("job", "fingerprint")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    job: Job
    fingerprint: _containers.ScalarMap[str, str]
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ...) -> None: ...

class PrefillEvent(_message.Message):
    __slots__ = ("payload", "frame", "manifest", "first_token")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    frame: Frame
    manifest: Manifest
    first_token: FirstToken
    def __init__(self, payload: _Optional[bytes] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ..., first_token: _Optional[_Union[FirstToken, _Mapping]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[ManifestPart]
    def __init__(self, parts: _Optional[_Iterable[_Union[ManifestPart, _Mapping]]] = ...) -> None: ...

class ManifestPart(_message.Message):
    __slots__ = ("name", "rows", "row_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    row_bytes: int
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., row_bytes: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("part", "first_row", "checksum")
    PART_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    part: int
    first_row: int
    checksum: int
    def __init__(self, part: _Optional[int] = ..., first_row: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class FirstToken(_message.Message):
    __slots__ = ("id", "logprobs", "prefill_seconds", "checksum")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprobs: _inference_pb2.TokenLogprobs
    prefill_seconds: float
    checksum: int
    def __init__(self, id: _Optional[int] = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ..., prefill_seconds: _Optional[float] = ..., checksum: _Optional[int] = ...) -> None: ...
