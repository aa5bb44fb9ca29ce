"""What a state_dict says about itself: its format version, target, settings and decisions."""

import hashlib
import json
import zlib
from typing import Literal, NamedTuple

from torch import Tensor

from fxquant.errors import CheckpointError
from fxquant.plan.records import Decisions
from fxquant.spec import rules
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.stored import FORMAT_VERSION, check_version

DAMAGED = "The checkpoint's fxquant header is damaged. Use another checkpoint."
_LONGEST = 1 << 28  # bytes of JSON; a graph of 10,000 ops takes under a hundredth of that
# Compression starts from this, which halves a small model's header. It is part of the format.
_USUAL_TEXT = (
    b'["converted","x86","openvino","xnnpack","reference",["prepared","onnxruntime",[2,[],[""],{"'
    b'.gate",[[8,true,-128,127,null,null,null,false,false,"half_even"],[0.0,1.0],true]],'
    b'[[4,false,0,15,[[4,true,-8,7,1,null,null,true,false,"half_even"],[-8,7],32,true],'
    b'"add_act","linear_act","residual","conv_bn","conv_act","conv_bn_act","add.output","cat.'
    b'"float",false,null,null],[1,"passthrough",false,null,null],[2,"quantized",true,null,null]],'
    b'[[8,true,-63,63,1,null,null,true,false,"half_even"],[-127,127],32,false],null,0],'
    b'"reuse",1],"dequantize",2]],"quantize",0],[],[],[]]}]]'
    b'.input",[[8,false,0,255,null,null,null,false,false,"half_even"],null,false]],["'
    b'.output",[[8,false,0,255,null,null,null,false,false,"half_even"],null,false]]],[['
)
# Version 1 knows these settings. One that is added later must not change what it stored.
_CONFIG_KEYS = (
    *("weight_bits", "activation_bits", "bias_bits", "per_channel", "symmetric_weights"),
    *("symmetric_activations", "learn_ranges", "overrides", "keep_float"),
)
_LATER_CONFIG_KEYS = ("group_size", "dynamic_activations")  # they count only when set
_NUMBER_FORMAT_KEYS = (
    *("weight_limit", "depthwise_weight_limit", "per_channel", "signed_activations"),
    *("symmetric_activations", "power_of_two_scales", "rounding", "bias_bits"),
)


class Header(NamedTuple):
    kind: Literal["prepared", "converted"]
    target: str
    number_format: str  # a digest
    config: str  # a digest
    decisions: Decisions | None  # a converted model's are in its graphs


def describe(target: Target, config: Config, decisions: Decisions | None) -> Header:
    settings = config.to_dict()
    later = [{key: settings[key]} for key in _LATER_CONFIG_KEYS if settings[key]]
    return Header(
        "converted" if decisions is None else "prepared",
        target.name,
        _digest([getattr(target, key) for key in _NUMBER_FORMAT_KEYS]),
        _digest([settings[key] for key in _CONFIG_KEYS] + later),
        decisions,
    )


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:12]


def pack(header: Header) -> bytes:
    """The format version in one byte, and then a JSON list, compressed and with a checksum."""
    decisions = header.decisions and list(vars(header.decisions).values())
    text = json.dumps([*header[:-1], decisions], separators=(",", ":"))
    writer = zlib.compressobj(9, zdict=_USUAL_TEXT)
    return bytes([FORMAT_VERSION]) + writer.compress(text.encode()) + writer.flush()


def unpack(stored: object) -> Header:
    try:
        if not isinstance(stored, Tensor):
            raise TypeError
        version, *packed = bytes(stored.float().round().long().tolist())
        check_version(version, "The checkpoint")
        reader = zlib.decompressobj(zdict=_USUAL_TEXT)
        *fields, decisions = json.loads(reader.decompress(bytes(packed), _LONGEST))
        header = Header(*fields, decisions and Decisions(*decisions))  # type: ignore[call-arg]
    except (TypeError, ValueError, zlib.error) as error:
        raise CheckpointError(DAMAGED) from error
    if not reader.eof:
        raise CheckpointError(DAMAGED)
    if header.decisions is not None and header.decisions.rules > rules.LATEST:
        raise CheckpointError("The checkpoint was planned by a later release. Upgrade fxquant.")
    return header
