"""Errors in the shape that OpenAI's clients expect."""

from typing import Any

from pydantic import ValidationError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    """A refusal, with its HTTP status. Clients retry only 408, 409, 429 and statuses from 500 on."""

    def __init__(
        self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        """The JSON that the client gets."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid_field(error: ValidationError) -> ApiError:
    """Describe the field of a request that failed validation."""
    # Of a union's alternatives, the one that got furthest is the one that the client meant.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    param = ""
    for part in problem["loc"]:
        if isinstance(part, int):
            param += f"[{part}]"
        elif part.isidentifier() and part not in ("str", "int"):  # The others name a union's alternatives.
            param += f".{part[:64]}"
    param = param.removeprefix(".")
    if problem["type"] == "missing":
        message = f"Missing required parameter: '{param}'."
        return ApiError(message, code="missing_required_parameter", param=param)
    reason = problem["msg"].removeprefix("Value error, ")[:300]
    if problem["type"] == "model_type":  # pydantic would name a class of ours.
        reason = "Input should be an object"
    return ApiError(f"Invalid value for '{param}': {reason}.", code="invalid_value", param=param)


def unsupported(param: str, reason: str) -> ApiError:
    """Refuse a field that cannot be honoured or ignored."""
    return ApiError(f"Unsupported parameter: '{param}'. {reason}", code="unsupported_parameter", param=param)


def context_overflow(context: int, prompt_tokens: int, reply_tokens: int, param: str) -> ApiError:
    """Refuse a prompt that leaves no room for its reply, in OpenAI's words, which frameworks search for."""
    return ApiError(
        f"This model's maximum context length is {context} tokens. However, you requested "
        f"{prompt_tokens + reply_tokens} tokens ({prompt_tokens} in the {param}, {reply_tokens} in the "
        f"completion). Please reduce the length of the {param} or completion.",
        code=CONTEXT_LENGTH_EXCEEDED,
        param=param,
    )
