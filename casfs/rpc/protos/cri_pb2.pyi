from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Id(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ImageSpec(_message.Message):
    __slots__ = ("image",)
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    image: str
    def __init__(self, image: _Optional[str] = ...) -> None: ...

class ImageRequest(_message.Message):
    __slots__ = ("image",)
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    image: ImageSpec
    def __init__(self, image: _Optional[_Union[ImageSpec, _Mapping]] = ...) -> None: ...

class ListImagesResponse(_message.Message):
    __slots__ = ("images",)
    class Image(_message.Message):
        __slots__ = ("repo_tags",)
        REPO_TAGS_FIELD_NUMBER: _ClassVar[int]
        repo_tags: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, repo_tags: _Optional[_Iterable[str]] = ...) -> None: ...
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedCompositeFieldContainer[ListImagesResponse.Image]
    def __init__(self, images: _Optional[_Iterable[_Union[ListImagesResponse.Image, _Mapping]]] = ...) -> None: ...

class ImageFsInfoResponse(_message.Message):
    __slots__ = ("image_filesystems",)
    class Identifier(_message.Message):
        __slots__ = ("mountpoint",)
        MOUNTPOINT_FIELD_NUMBER: _ClassVar[int]
        mountpoint: str
        def __init__(self, mountpoint: _Optional[str] = ...) -> None: ...
    class Number(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: int
        def __init__(self, value: _Optional[int] = ...) -> None: ...
    class Usage(_message.Message):
        __slots__ = ("fs_id", "used_bytes")
        FS_ID_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        fs_id: ImageFsInfoResponse.Identifier
        used_bytes: ImageFsInfoResponse.Number
        def __init__(self, fs_id: _Optional[_Union[ImageFsInfoResponse.Identifier, _Mapping]] = ..., used_bytes: _Optional[_Union[ImageFsInfoResponse.Number, _Mapping]] = ...) -> None: ...
    IMAGE_FILESYSTEMS_FIELD_NUMBER: _ClassVar[int]
    image_filesystems: _containers.RepeatedCompositeFieldContainer[ImageFsInfoResponse.Usage]
    def __init__(self, image_filesystems: _Optional[_Iterable[_Union[ImageFsInfoResponse.Usage, _Mapping]]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("verbose",)
    VERBOSE_FIELD_NUMBER: _ClassVar[int]
    verbose: bool
    def __init__(self, verbose: bool = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("info",)
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: _containers.ScalarMap[str, str]
    def __init__(self, info: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListPodSandboxResponse(_message.Message):
    __slots__ = ("items",)
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        READY: _ClassVar[ListPodSandboxResponse.State]
        NOT_READY: _ClassVar[ListPodSandboxResponse.State]
    READY: ListPodSandboxResponse.State
    NOT_READY: ListPodSandboxResponse.State
    class PodSandbox(_message.Message):
        __slots__ = ("id", "state")
        ID_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        id: str
        state: ListPodSandboxResponse.State
        def __init__(self, id: _Optional[str] = ..., state: _Optional[_Union[ListPodSandboxResponse.State, str]] = ...) -> None: ...
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[ListPodSandboxResponse.PodSandbox]
    def __init__(self, items: _Optional[_Iterable[_Union[ListPodSandboxResponse.PodSandbox, _Mapping]]] = ...) -> None: ...

class Namespaces(_message.Message):
    __slots__ = ("network",)
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        POD: _ClassVar[Namespaces.Mode]
        CONTAINER: _ClassVar[Namespaces.Mode]
        NODE: _ClassVar[Namespaces.Mode]
    POD: Namespaces.Mode
    CONTAINER: Namespaces.Mode
    NODE: Namespaces.Mode
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    network: Namespaces.Mode
    def __init__(self, network: _Optional[_Union[Namespaces.Mode, str]] = ...) -> None: ...

class PodSandboxConfig(_message.Message):
    __slots__ = ("metadata", "linux")
    class Metadata(_message.Message):
        __slots__ = ("name", "uid", "namespace")
        NAME_FIELD_NUMBER: _ClassVar[int]
        UID_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        name: str
        uid: str
        namespace: str
        def __init__(self, name: _Optional[str] = ..., uid: _Optional[str] = ..., namespace: _Optional[str] = ...) -> None: ...
    class Security(_message.Message):
        __slots__ = ("namespace_options",)
        NAMESPACE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        namespace_options: Namespaces
        def __init__(self, namespace_options: _Optional[_Union[Namespaces, _Mapping]] = ...) -> None: ...
    class Linux(_message.Message):
        __slots__ = ("security_context",)
        SECURITY_CONTEXT_FIELD_NUMBER: _ClassVar[int]
        security_context: PodSandboxConfig.Security
        def __init__(self, security_context: _Optional[_Union[PodSandboxConfig.Security, _Mapping]] = ...) -> None: ...
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    metadata: PodSandboxConfig.Metadata
    linux: PodSandboxConfig.Linux
    def __init__(self, metadata: _Optional[_Union[PodSandboxConfig.Metadata, _Mapping]] = ..., linux: _Optional[_Union[PodSandboxConfig.Linux, _Mapping]] = ...) -> None: ...

class ContainerConfig(_message.Message):
    __slots__ = ("metadata", "image", "linux")
    class Metadata(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class Security(_message.Message):
        __slots__ = ("namespace_options", "run_as_username")
        NAMESPACE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        RUN_AS_USERNAME_FIELD_NUMBER: _ClassVar[int]
        namespace_options: Namespaces
        run_as_username: str
        def __init__(self, namespace_options: _Optional[_Union[Namespaces, _Mapping]] = ..., run_as_username: _Optional[str] = ...) -> None: ...
    class Linux(_message.Message):
        __slots__ = ("security_context",)
        SECURITY_CONTEXT_FIELD_NUMBER: _ClassVar[int]
        security_context: ContainerConfig.Security
        def __init__(self, security_context: _Optional[_Union[ContainerConfig.Security, _Mapping]] = ...) -> None: ...
    METADATA_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    metadata: ContainerConfig.Metadata
    image: ImageSpec
    linux: ContainerConfig.Linux
    def __init__(self, metadata: _Optional[_Union[ContainerConfig.Metadata, _Mapping]] = ..., image: _Optional[_Union[ImageSpec, _Mapping]] = ..., linux: _Optional[_Union[ContainerConfig.Linux, _Mapping]] = ...) -> None: ...

class RunPodSandboxRequest(_message.Message):
    __slots__ = ("config",)
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    config: PodSandboxConfig
    def __init__(self, config: _Optional[_Union[PodSandboxConfig, _Mapping]] = ...) -> None: ...

class CreateContainerRequest(_message.Message):
    __slots__ = ("pod_sandbox_id", "config", "sandbox_config")
    POD_SANDBOX_ID_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_CONFIG_FIELD_NUMBER: _ClassVar[int]
    pod_sandbox_id: str
    config: ContainerConfig
    sandbox_config: PodSandboxConfig
    def __init__(self, pod_sandbox_id: _Optional[str] = ..., config: _Optional[_Union[ContainerConfig, _Mapping]] = ..., sandbox_config: _Optional[_Union[PodSandboxConfig, _Mapping]] = ...) -> None: ...

class ExecSyncRequest(_message.Message):
    __slots__ = ("container_id", "cmd")
    CONTAINER_ID_FIELD_NUMBER: _ClassVar[int]
    CMD_FIELD_NUMBER: _ClassVar[int]
    container_id: str
    cmd: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, container_id: _Optional[str] = ..., cmd: _Optional[_Iterable[str]] = ...) -> None: ...

class ExecSyncResponse(_message.Message):
    __slots__ = ("stdout",)
    STDOUT_FIELD_NUMBER: _ClassVar[int]
    stdout: bytes
    def __init__(self, stdout: _Optional[bytes] = ...) -> None: ...
