"""The files of a backup under a prefix in an S3 bucket."""

from io import BytesIO

from botocore.exceptions import ClientError

from rollhouse.backup.stores import Store
from rollhouse.ingest.sources.files.bucket import asking, connect


class Bucket(Store):
    is_cheap_to_read = False

    def __init__(self, address: str) -> None:
        self._client, self._name, keys = connect(address)
        self._prefix = keys.strip("/") + "/" if keys.strip("/") else ""
        self.place = f"s3://{self._name}/{self._prefix}".rstrip("/")

    def sizes(self, folder: str) -> dict[str, int]:
        with asking(self.place):
            lister = self._client.get_paginator("list_objects_v2")
            pages = lister.paginate(Bucket=self._name, Prefix=f"{self._prefix}{folder}/")
            found = (each for page in pages for each in page.get("Contents", ()))
            return {each["Key"].removeprefix(self._prefix): each["Size"] for each in found}

    def read(self, name: str) -> bytes | None:
        with asking(self.place):
            try:  # Unlike `get_object`, this tries again if the connection breaks half-way.
                self._client.download_fileobj(self._name, self._prefix + name, data := BytesIO())
            except ClientError as error:
                if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                    return None
                raise
        return data.getvalue()

    def write(self, name: str, data: bytes) -> None:
        with asking(self.place, "write to"):
            self._client.put_object(Bucket=self._name, Key=self._prefix + name, Body=data)

    def delete(self, name: str) -> None:
        with asking(self.place, "write to"):
            self._client.delete_object(Bucket=self._name, Key=self._prefix + name)
