"""From what a user calls a model to an open file."""

from contextlib import suppress

from llmlab import gguf
from llmlab.errors import FileError, MissingFileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.sources import ollama
from llmlab.sources.cache_folder import cache_folder

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_source(source: PathLike | None) -> gguf.GGUFFile:
    """The libraries for the network and for conversion are slow to import, so each way in waits."""
    if source is None:
        return default_model()
    scheme, colon, name = source.strip().partition(":") if isinstance(source, str) else ("", "", "")
    match scheme.lower() + colon:
        case "hf:":
            from llmlab.sources.repos import open_repo

            return open_repo(name)
        case "http:" | "https:":
            from llmlab.sources.remote import open_url

            return open_url(str(source).strip())
        case "ollama:":
            return ollama.open_model(name)
    return _open_path(source)


def default_model() -> gguf.GGUFFile:
    """The first call downloads and converts it. Later ones just open the result."""
    path = cache_folder() / f"{DEFAULT_REPO.replace('/', '--')}-f16.gguf"
    with suppress(FileError):  # a copy that is missing or cut short is made again
        if not (file := gguf.read(path)).parts[0].missing_bytes:
            return file
    from llmlab.sources.conversion.converter import convert

    return gguf.read(convert(f"hf:{DEFAULT_REPO}", path, "f16", overwrite=True, progress=True))


def _open_path(source: PathLike) -> gguf.GGUFFile:
    path = as_path(source)
    with reporting("read", path):
        # A folder of GGUF files often has the config.json of the model that they were made from.
        is_checkpoint = (path / "config.json").is_file() and (
            any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))
        )
    if is_checkpoint:
        from llmlab.sources.conversion.checkpoint import Checkpoint
        from llmlab.sources.conversion.converter import open_checkpoint

        return open_checkpoint(Checkpoint.open(path))
    try:
        return gguf.read(path)
    except MissingFileError as error:
        if path.is_absolute() or len(path.parts) > 2 or path.suffix == ".gguf":
            raise
        others = f"hf:{source}" if len(path.parts) == 2 else f"hf:ORG/{source} or ollama:{source}"
        raise MissingFileError(f"{error} If it is not a file, try {others}") from None
