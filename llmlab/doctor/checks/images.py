"""Images and their markers that do not pair up."""

from collections.abc import Iterator

from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, WARNING, Evidence, Finding, Severity
from llmlab.errors import FileError, MisplacedImageError
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.vision import check_width
from llmlab.prompts.images import image_parts
from llmlab.templates.environment import DIALECTS

_MARKERS = ("<image>", "<start_of_image>", "<__media__>")
_AS_A_PART = "Take the marker out, and send each image as an image_url part, where it belongs."


def image_misplaced(exam: Exam) -> Iterator[Finding]:
    file, given = exam.model.file, exam.given
    if file.projector and file.projector.parts:
        if missing := sum(part.missing_bytes for part in file.projector.parts):
            message, seen = (
                f"{file.projector.location} is incomplete.",
                f"It lacks {missing:,} bytes",
            )
            yield Finding("file-damaged", ERROR, message, Evidence(seen), "Download it again.")
        if exam.reads_weights:
            exam.gaps.append("the image encoder's weights")
        try:
            check_width(file.projector, Hyperparameters(file.metadata).n_embd)
        except FileError as error:
            yield _from_error(error, ERROR, "The two headers show it")
    images = [path for path, _ in image_parts(given.messages or ())]
    for engine in dict.fromkeys([given.engine, *DIALECTS]) if images else ():
        if isinstance(sent := exam.sent(engine), MisplacedImageError):
            yield _from_error(
                sent, ERROR if engine == given.engine else WARNING, f"It is so in {engine}"
            )
            return
    if not (images or file.projector):
        return
    texts = {f"messages[{n}]": message.text for n, message in enumerate(given.messages or ())}
    texts |= (
        {"The prompt": given.prompt.text}
        if given.prompt and not given.prompt.chat and not given.prompt.images
        else {}
    )
    for where, text in texts.items():
        if marker := next((each for each in _MARKERS if each in text), None):
            at = text.index(marker)
            message = (
                f"{where} spells {marker}, and no image goes there. The model will see nothing "
                "at that place."
            )
            evidence = Evidence("It has", text=text[max(at - 20, 0) : at + 40])
            yield Finding("image-misplaced", WARNING, message, evidence, _AS_A_PART)
            return


def _from_error(error: Exception, severity: Severity, caption: str) -> Finding:
    """The error's last sentence says what to do."""
    message, _, fix = str(error).rpartition(". ")
    return Finding("image-misplaced", severity, f"{message}.", Evidence(caption), fix)
