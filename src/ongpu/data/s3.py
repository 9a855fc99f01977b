"""S3 and the stores that speak its protocol, with the usual AWS configuration."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from ongpu.data import buckets
from ongpu.data.buckets import Address, Login, Object, Part
from ongpu.model.findings import Error, choose_from, refuse

_WRONG_KEY = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_SET_A_KEY = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put them in ~/.aws/credentials"


class S3:
    def __init__(self, address: Address, login: Login) -> None:
        self.address, self.login, self.endpoint = address, login, login.endpoint or "S3"
        self.own, self.has_key = {"Bucket": address.bucket}, True
        with self._explained():
            session = boto3.Session(profile_name=login.profile)
            self.has_key = session.get_credentials() is not None  # a public bucket needs none
            config = Config(
                signature_version="s3v4" if self.has_key else UNSIGNED,
                retries={"mode": "standard", "total_max_attempts": 8},
                connect_timeout=10,
                max_pool_connections=2 * buckets.THREADS,
                # Many stores other than Amazon's refuse the chunked uploads that these bring.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            self.client = session.client("s3", endpoint_url=login.endpoint, config=config)
        self.endpoint = self.client.meta.endpoint_url

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as problem:
            raise self._refusal(problem.response.get("Error", {})) from None
        except exceptions.ProfileNotFound as problem:
            from botocore.session import Session

            known = Session().full_config["profiles"]
            message = f"the AWS configuration has no profile {problem.kwargs['profile']}"
            raise refuse(
                "no-key", message, choose_from(message.split()[-1], known) if known else _SET_A_KEY
            ) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as problem:
            raise buckets.unreachable(self.endpoint, problem) from None
        except exceptions.ParamValidationError as problem:
            raise refuse("bad-option", f"{self.address}: {str(problem).splitlines()[-1]}") from None
        except (exceptions.BotoCoreError, ValueError) as problem:
            raise refuse(
                "no-key", f"the AWS configuration does not work: {problem}", _SET_A_KEY
            ) from None

    def _refusal(self, said: dict[str, str]) -> Error:
        code, evidence = said.get("Code", ""), [f"{said.get('Code')}: {said.get('Message')}"]
        if code == "NoSuchBucket":
            return buckets.no_bucket(self.address)
        if code in ("PreconditionFailed", "NoSuchKey"):
            return buckets.has_changed(self.address)
        if not self.has_key and code in ("AccessDenied", "403"):
            return refuse(
                "no-key", f"{self.address} needs a key, and none is configured", _SET_A_KEY
            )
        if code in _WRONG_KEY:
            fix = "check the key and its secret, the profile, and the endpoint"
            return refuse(
                "wrong-credentials", f"{self.endpoint} does not accept your key", fix, evidence
            )
        if code in ("AccessDenied", "403"):
            message = f"your key may not do that with {self.address}"
            return refuse(
                "wrong-credentials", message, "ask its owner, or use another profile", evidence
            )
        return refuse(
            "bucket-error", f"{self.endpoint} refused that for {self.address}", None, evidence
        )

    def _pages(self, operation: str, key: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        with self._explained():
            for page in self.client.get_paginator(operation).paginate(**arguments):
                yield from page.get(key, ())

    def _call(self, operation: str, **arguments: Any) -> Any:
        if "Body" in arguments:
            arguments["ContentMD5"] = buckets.content_md5(arguments["Body"])
        with self._explained():
            return getattr(self.client, operation)(**self.own, **arguments)

    def make(self) -> bool:
        try:
            self._call("list_objects_v2", MaxKeys=1)
            return False
        except Error as problem:
            if problem.code == "no-internet":
                raise
        region = self.client.meta.region_name
        is_amazons = ".amazonaws." in self.endpoint and region not in ("us-east-1", "aws-global")
        place = {"CreateBucketConfiguration": {"LocationConstraint": region}} if is_amazons else {}
        self._call("create_bucket", **place)
        return True

    def buckets(self) -> list[str]:
        if not self.has_key:
            raise self._refusal({"Code": "AccessDenied"})
        return [one["Name"] for one in self._pages("list_buckets", "Buckets")]

    def objects(self, start: str) -> Iterator[Object]:
        for one in self._pages("list_objects_v2", "Contents", **self.own, Prefix=start):
            tag, moment = one.get("ETag", ""), one["LastModified"].timestamp()
            yield Object(one["Key"], one["Size"], tag.strip('"'), moment, tag)

    def read(self, one: Object, offset: int, length: int) -> bytes:
        same = {"IfMatch": one.version} if one.version else {}
        part = f"bytes={offset}-{offset + length - 1}"
        body = self._call("get_object", Key=one.name, Range=part, **same)["Body"]
        with self._explained():
            return bytes(body.read())

    def put(self, name: str, data: bytes) -> None:
        self._call("put_object", Key=name, Body=data)

    def begin(self, name: str) -> tuple[str, dict[int, Part]]:
        with contextlib.suppress(Error):  # a key may be allowed to write and not to list
            for one in self._pages("list_multipart_uploads", "Uploads", **self.own, Prefix=name):
                if one["Key"] == name:
                    parts = self._pages(
                        "list_parts", "Parts", **self.own, Key=name, UploadId=one["UploadId"]
                    )
                    return one["UploadId"], {
                        x["PartNumber"]: Part(x["ETag"].strip('"'), x["ETag"]) for x in parts
                    }
        return self._call("create_multipart_upload", Key=name)["UploadId"], {}

    def put_part(self, name: str, upload: str, number: int, data: bytes) -> str:
        return str(
            self._call("upload_part", Key=name, UploadId=upload, PartNumber=number, Body=data)[
                "ETag"
            ]
        )

    def finish(self, name: str, upload: str, etags: Sequence[str]) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        self._call(
            "complete_multipart_upload", Key=name, UploadId=upload, MultipartUpload={"Parts": parts}
        )

    def sign(self, start: str, names: Sequence[str]) -> list[str] | None:
        sign = self.client.generate_presigned_url
        with self._explained():
            return [sign("get_object", {**self.own, "Key": x}, buckets.SIGNED_S) for x in names]

    def revoke(self) -> None:
        """They can only expire."""
