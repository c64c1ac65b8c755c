"""The exception that ends one study of a tool run."""

from brainsieve.schema.tools import ToolReasonCode


class ToolFailure(Exception):
    """The study is skipped or fails, according to `code`. No further attempt is made."""

    def __init__(self, code: ToolReasonCode, message: str) -> None:
        super().__init__(message)
        self.code = code
