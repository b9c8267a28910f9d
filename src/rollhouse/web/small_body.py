"""Read a request's small JSON body. FastAPI would read one of any size, and before the token is checked."""

from typing import Any

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel, ConfigDict, ValidationError

from rollhouse.errors import InputError

_LARGEST = 1 << 20


class Body(BaseModel):
    """An unknown field is refused, for a misspelt filter would choose everything."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def given(cls) -> Any:
        """Return the dependency that reads it. List it after the guard."""

        async def parse(request: Request) -> Body:
            try:
                return cls.model_validate_json(await read(request))
            except ValidationError as error:
                first = error.errors()[0]
                if not first["loc"]:
                    raise InputError("the body has to be a JSON object, such as {}") from None
                raise InputError(f"{first['loc'][0]!s:.100}: {first['msg']}") from None

        return Depends(parse)

    @classmethod
    def described(cls) -> dict[str, Any]:
        """Return a route's `openapi_extra`."""
        return {"requestBody": {"content": {"application/json": {"schema": cls.model_json_schema()}}, "required": True}}


async def read(request: Request) -> bytes:
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > _LARGEST:
            raise HTTPException(413, f"a request has at most {_LARGEST >> 20} MiB")
    return bytes(body)
