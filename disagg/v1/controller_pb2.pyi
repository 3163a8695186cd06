from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_STARTING: _ClassVar[WorkerState]
    WORKER_STATE_READY: _ClassVar[WorkerState]
    WORKER_STATE_FAILED: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_STARTING: WorkerState
WORKER_STATE_READY: WorkerState
WORKER_STATE_FAILED: WorkerState
WORKER_STATE_DRAINING: WorkerState

class WatchRequest(_message.Message):
    __slots__ = ("release",)
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    release: str
    def __init__(self, release: _Optional[str] = ...) -> None: ...

class GetModelFilesRequest(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class ModelFiles(_message.Message):
    __slots__ = ("name", "files", "digest", "options")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.ScalarMap[str, bytes]
    digest: str
    options: str
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Mapping[str, bytes]] = ..., digest: _Optional[str] = ..., options: _Optional[str] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("prefill", "decode")
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    prefill: int
    decode: int
    def __init__(self, prefill: _Optional[int] = ..., decode: _Optional[int] = ...) -> None: ...

class RestartRequest(_message.Message):
    __slots__ = ("model", "revision", "grace_seconds")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    grace_seconds: int
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., grace_seconds: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ("generations",)
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    generations: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, generations: _Optional[_Iterable[int]] = ...) -> None: ...

class HoldResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Fleet(_message.Message):
    __slots__ = ("workers", "pools", "controller", "version", "opened", "release", "models", "generation", "rollout")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PoolSize
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PoolSize, _Mapping]] = ...) -> None: ...
    class ModelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Model
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[Member]
    pools: _containers.MessageMap[str, PoolSize]
    controller: ControllerInfo
    version: int
    opened: bool
    release: str
    models: _containers.MessageMap[int, Model]
    generation: int
    rollout: Rollout
    def __init__(self, workers: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., pools: _Optional[_Mapping[str, PoolSize]] = ..., controller: _Optional[_Union[ControllerInfo, _Mapping]] = ..., version: _Optional[int] = ..., opened: _Optional[bool] = ..., release: _Optional[str] = ..., models: _Optional[_Mapping[int, Model]] = ..., generation: _Optional[int] = ..., rollout: _Optional[_Union[Rollout, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("source", "revision", "folder", "names", "digest", "fingerprint", "deadline")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    source: str
    revision: str
    folder: str
    names: _containers.RepeatedScalarFieldContainer[str]
    digest: str
    fingerprint: _containers.ScalarMap[str, str]
    deadline: float
    def __init__(self, source: _Optional[str] = ..., revision: _Optional[str] = ..., folder: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., digest: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., deadline: _Optional[float] = ...) -> None: ...

class Rollout(_message.Message):
    __slots__ = ("generation", "source", "grace_seconds", "error")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    generation: int
    source: str
    grace_seconds: int
    error: str
    def __init__(self, generation: _Optional[int] = ..., source: _Optional[str] = ..., grace_seconds: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class PoolSize(_message.Message):
    __slots__ = ("wanted", "least")
    WANTED_FIELD_NUMBER: _ClassVar[int]
    LEAST_FIELD_NUMBER: _ClassVar[int]
    wanted: int
    least: int
    def __init__(self, wanted: _Optional[int] = ..., least: _Optional[int] = ...) -> None: ...

class ControllerInfo(_message.Message):
    __slots__ = ("address", "pid", "restarts")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    address: str
    pid: int
    restarts: int
    def __init__(self, address: _Optional[str] = ..., pid: _Optional[int] = ..., restarts: _Optional[int] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("id", "role", "state", "restarts", "progress", "error", "endpoint", "outdated", "generation")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: WorkerState
    restarts: int
    progress: float
    error: str
    endpoint: Endpoint
    outdated: bool
    generation: int
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[_Union[WorkerState, str]] = ..., restarts: _Optional[int] = ..., progress: _Optional[float] = ..., error: _Optional[str] = ..., endpoint: _Optional[_Union[Endpoint, _Mapping]] = ..., outdated: _Optional[bool] = ..., generation: _Optional[int] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("address", "pid", "max_model_len", "vocab_size", "chunk_size", "device", "dtype", "fingerprint", "page_size", "prefix_pages", "follower_pids", "group_addresses", "max_seqs", "has_state", "hash_ahead")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PREFIX_PAGES_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_PIDS_FIELD_NUMBER: _ClassVar[int]
    GROUP_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQS_FIELD_NUMBER: _ClassVar[int]
    HAS_STATE_FIELD_NUMBER: _ClassVar[int]
    HASH_AHEAD_FIELD_NUMBER: _ClassVar[int]
    address: str
    pid: int
    max_model_len: int
    vocab_size: int
    chunk_size: int
    device: str
    dtype: str
    fingerprint: _containers.ScalarMap[str, str]
    page_size: int
    prefix_pages: int
    follower_pids: _containers.RepeatedScalarFieldContainer[int]
    group_addresses: _containers.RepeatedScalarFieldContainer[str]
    max_seqs: int
    has_state: bool
    hash_ahead: int
    def __init__(self, address: _Optional[str] = ..., pid: _Optional[int] = ..., max_model_len: _Optional[int] = ..., vocab_size: _Optional[int] = ..., chunk_size: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., page_size: _Optional[int] = ..., prefix_pages: _Optional[int] = ..., follower_pids: _Optional[_Iterable[int]] = ..., group_addresses: _Optional[_Iterable[str]] = ..., max_seqs: _Optional[int] = ..., has_state: _Optional[bool] = ..., hash_ahead: _Optional[int] = ...) -> None: ...
