import base64
import random
import uuid

import pytest

from tfhooks.core.secrets import safe_command, safe_params


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("header", "Authorization: Bearer abc"),
        ("passphrase", "horse"),
        ("hftoken", "abc"),
        ("wandbKeyValue", "abc"),
        ("password", "123456"),
        ("db.pass", "abc"),
        ("data", "gs://bucket/train.tfrecord?sig=abc"),
        ("data", "s3://me:abc@bucket/train"),
        ("notify", "https://chat.invalid/services/abc"),
        ("db", "postgres://me:a/b,c@db.invalid/runs"),
        ("user", "me:abc"),
        ("storage", "AccountName=me;Shared=abc"),
        ("hparams", "rate=0.1,token=abc,def"),
        ("config", '{"x": "abc"}'),
        ("genome", "ACGT" * 500_000),
    ],
    ids=lambda text: text[:20],
)
def test_what_may_be_a_secret_is_hidden(name, value):
    assert safe_params({name: value}) == {name: "***"}
    command = safe_command([f"--{name}={value}", f"--{name}", value])
    assert command == [f"--{name}=***", f"--{name}", "***"]


def test_random_keys_are_hidden_under_any_name():
    draw = random.Random(0).getrandbits
    for _ in range(300):
        key = draw(240).to_bytes(30, "big")
        keys = [key.hex()[:32], base64.b64encode(key).decode(), str(uuid.UUID(bytes=key[:16]))]
        assert safe_command(keys) == ["***"] * 3


def test_a_secret_may_start_with_a_dash_or_be_joined_to_its_flag():
    command = safe_command(["-phunter2", "--auth", "me", "-abc", "--steps", "5"])
    assert command == ["***", "--auth", "***", "***", "--steps", "5"]


def test_ordinary_settings_are_kept():
    command = """classify.py train --task_name=CoLA --do_train --learning_rate 2e-5 --bias -0.5
        --init_checkpoint=gs://bert_models/2018_10_18/uncased_L-12_H-768_A-12/bert_model.ckpt
        --output_dir /tmp/tmp8x2k1q0z --input_file=data/train-*.tfrecord,../more --use_auth=false
        --hparams=rate=0.1,sizes=[1,2] --max_tokens=4096 --key_dim=64 --tokenizer=wordpiece
        --model resnet50v2 --beta=0.8999999761581421 -n 3""".split()  # noqa: SIM905
    assert safe_command(command) == command
