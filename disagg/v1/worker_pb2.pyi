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
    __slots__ = ("request_id", "tokens", "prompt_length", "max_tokens", "sampling", "stop_tokens", "logprobs", "cache_salt", "prompt_logprobs", "grammar", "min_tokens", "priority")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_tokens: int
    sampling: _inference_pb2.Sampling
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    cache_salt: str
    prompt_logprobs: int
    grammar: str
    min_tokens: int
    priority: int
    def __init__(self, request_id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[_inference_pb2.Sampling, _Mapping]] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., cache_salt: _Optional[str] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[str] = ..., min_tokens: _Optional[int] = ..., priority: _Optional[int] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("job", "prefill_address", "spare_prefill_address", "accepted_before", "prefill_cached_tokens", "peer_address", "prefill_peer_address", "peer_cached_tokens")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SPARE_PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    job: Job
    prefill_address: str
    spare_prefill_address: str
    accepted_before: bool
    prefill_cached_tokens: int
    peer_address: str
    prefill_peer_address: str
    peer_cached_tokens: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., prefill_address: _Optional[str] = ..., spare_prefill_address: _Optional[str] = ..., accepted_before: _Optional[bool] = ..., prefill_cached_tokens: _Optional[int] = ..., peer_address: _Optional[str] = ..., prefill_peer_address: _Optional[str] = ..., peer_cached_tokens: _Optional[int] = ...) -> None: ...

class WatchPrefixesRequest(_message.Message):
    __slots__ = ("most_pages",)
    MOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    most_pages: int
    def __init__(self, most_pages: _Optional[int] = ...) -> None: ...

class PrefixChanges(_message.Message):
    __slots__ = ("one_in", "stored_pages", "evicted_pages", "stored_snapshots", "evicted_snapshots")
    ONE_IN_FIELD_NUMBER: _ClassVar[int]
    STORED_PAGES_FIELD_NUMBER: _ClassVar[int]
    EVICTED_PAGES_FIELD_NUMBER: _ClassVar[int]
    STORED_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    one_in: int
    stored_pages: _containers.RepeatedScalarFieldContainer[int]
    evicted_pages: _containers.RepeatedScalarFieldContainer[int]
    stored_snapshots: _containers.RepeatedScalarFieldContainer[int]
    evicted_snapshots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, one_in: _Optional[int] = ..., stored_pages: _Optional[_Iterable[int]] = ..., evicted_pages: _Optional[_Iterable[int]] = ..., stored_snapshots: _Optional[_Iterable[int]] = ..., evicted_snapshots: _Optional[_Iterable[int]] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("page_hashes", "address")
    PAGE_HASHES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    page_hashes: bytes
    address: str
    def __init__(self, page_hashes: _Optional[bytes] = ..., address: _Optional[str] = ...) -> None: ...

class PrefixLength(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    def __init__(self, pages: _Optional[int] = ...) -> None: ...

class DecodeEvent(_message.Message):
    __slots__ = ("token_ids", "logprobs", "finish", "prefill_seconds", "transfer_seconds", "transferred_tokens", "cached_tokens", "prompt_logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    finish: _inference_pb2.FinishReason
    prefill_seconds: float
    transfer_seconds: float
    transferred_tokens: int
    cached_tokens: int
    prompt_logprobs: _inference_pb2.PromptLogprobs
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., finish: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., prefill_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., transferred_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., prompt_logprobs: _Optional[_Union[_inference_pb2.PromptLogprobs, _Mapping]] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("job", "fingerprint", "have_pages", "peer_address", "page_hashes")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    HAVE_PAGES_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PAGE_HASHES_FIELD_NUMBER: _ClassVar[int]
    job: Job
    fingerprint: _containers.ScalarMap[str, str]
    have_pages: int
    peer_address: str
    page_hashes: bytes
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., have_pages: _Optional[int] = ..., peer_address: _Optional[str] = ..., page_hashes: _Optional[bytes] = ...) -> None: ...

class PrefillEvent(_message.Message):
    __slots__ = ("manifest", "ready", "first_token", "checksum")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    ready: Ready
    first_token: FirstToken
    checksum: int
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., first_token: _Optional[_Union[FirstToken, _Mapping]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("parts", "pages", "slot", "pools", "cached_tokens")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[ManifestPart]
    pages: _containers.RepeatedScalarFieldContainer[int]
    slot: int
    pools: _containers.RepeatedCompositeFieldContainer[Pool]
    cached_tokens: int
    def __init__(self, parts: _Optional[_Iterable[_Union[ManifestPart, _Mapping]]] = ..., pages: _Optional[_Iterable[int]] = ..., slot: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[Pool, _Mapping]]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class ManifestPart(_message.Message):
    __slots__ = ("name", "rows", "row_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    row_bytes: int
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., row_bytes: _Optional[int] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("id", "pages", "states", "address", "boot_id", "file", "cuda", "shard", "shards", "first_layer", "end_layer", "host_offset", "host_part", "nixl")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    HOST_OFFSET_FIELD_NUMBER: _ClassVar[int]
    HOST_PART_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    pages: int
    states: int
    address: str
    boot_id: str
    file: MemoryFile
    cuda: CudaIpc
    shard: int
    shards: int
    first_layer: int
    end_layer: int
    host_offset: int
    host_part: int
    nixl: NixlMemory
    def __init__(self, id: _Optional[bytes] = ..., pages: _Optional[int] = ..., states: _Optional[int] = ..., address: _Optional[str] = ..., boot_id: _Optional[str] = ..., file: _Optional[_Union[MemoryFile, _Mapping]] = ..., cuda: _Optional[_Union[CudaIpc, _Mapping]] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., host_offset: _Optional[int] = ..., host_part: _Optional[int] = ..., nixl: _Optional[_Union[NixlMemory, _Mapping]] = ...) -> None: ...

class NixlMemory(_message.Message):
    __slots__ = ("metadata", "address", "on_gpu")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    address: int
    on_gpu: bool
    def __init__(self, metadata: _Optional[bytes] = ..., address: _Optional[int] = ..., on_gpu: _Optional[bool] = ...) -> None: ...

class MemoryFile(_message.Message):
    __slots__ = ("pid", "descriptor")
    PID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    pid: int
    descriptor: int
    def __init__(self, pid: _Optional[int] = ..., descriptor: _Optional[int] = ...) -> None: ...

class CudaIpc(_message.Message):
    __slots__ = ("handle", "offset")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    offset: int
    def __init__(self, handle: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("pages", "layers")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    pages: int
    layers: int
    def __init__(self, pages: _Optional[int] = ..., layers: _Optional[int] = ...) -> None: ...

class FirstToken(_message.Message):
    __slots__ = ("id", "logprobs", "prefill_seconds", "held_seconds", "prompt_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprobs: _inference_pb2.TokenLogprobs
    prefill_seconds: float
    held_seconds: float
    prompt_logprobs: _inference_pb2.PromptLogprobs
    def __init__(self, id: _Optional[int] = ..., logprobs: _Optional[_Union[_inference_pb2.TokenLogprobs, _Mapping]] = ..., prefill_seconds: _Optional[float] = ..., held_seconds: _Optional[float] = ..., prompt_logprobs: _Optional[_Union[_inference_pb2.PromptLogprobs, _Mapping]] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("pool_id", "offsets", "sizes", "into")
    POOL_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    pool_id: bytes
    offsets: bytes
    sizes: bytes
    into: NixlMemory
    def __init__(self, pool_id: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., into: _Optional[_Union[NixlMemory, _Mapping]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("payload", "checksum")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    checksum: int
    def __init__(self, payload: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RankInfo(_message.Message):
    __slots__ = ("pool",)
    POOL_FIELD_NUMBER: _ClassVar[int]
    pool: Pool
    def __init__(self, pool: _Optional[_Union[Pool, _Mapping]] = ...) -> None: ...

class ReceiveCommand(_message.Message):
    __slots__ = ("start", "ready")
    START_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    start: ReceiveStart
    ready: Ready
    def __init__(self, start: _Optional[_Union[ReceiveStart, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ...) -> None: ...

class ReceiveStart(_message.Message):
    __slots__ = ("address", "manifest", "pages", "slot", "skipped_pages")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_PAGES_FIELD_NUMBER: _ClassVar[int]
    address: str
    manifest: Manifest
    pages: _containers.RepeatedScalarFieldContainer[int]
    slot: int
    skipped_pages: int
    def __init__(self, address: _Optional[str] = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ..., pages: _Optional[_Iterable[int]] = ..., slot: _Optional[int] = ..., skipped_pages: _Optional[int] = ...) -> None: ...

class ReceiveReport(_message.Message):
    __slots__ = ("moved_bytes", "failure", "message")
    class MovedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    moved_bytes: _containers.ScalarMap[str, int]
    failure: str
    message: str
    def __init__(self, moved_bytes: _Optional[_Mapping[str, int]] = ..., failure: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
