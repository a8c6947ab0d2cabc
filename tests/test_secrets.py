import random
import shlex
import string

import pytest

from samerun._core.secrets import Secrets, hide, masked

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "Zq7" + "x9Lm2Pw4" * 4


@pytest.mark.parametrize(
    "template",
    [
        "python train.py --hf_token @ --lr 0.1",
        "python train.py --api-key=@ --lr 0.1",
        "python train.py --key @",
        "python train.py --db-pass @",
        "python train.py --hubToken \\\n  @",
        "python main.py wandb.key=@ lr=0.1",
        "python main.py +logger.comet.key=@",
        "HF_TOKEN=@ python train.py",
        "PGPASSWORD=@ AWS_SECRET_ACCESS_KEY=@ python train.py",
        "sh -c 'python train.py --token @' && true",
        "python train.py --db postgresql://me:@<at>db.example:5432/runs",
        "redis://:@<at>localhost",
        "https://example.org/data?token=@&part=2",
        "curl -u me:@ https://example.org",
        "curl -H 'Authorization: Bearer @' https://example.org",
        'model = load("gpt2", token="@").to(device)',
        "os.environ['WANDB_API_KEY'] = '@'",
        'os.environ.setdefault("HF_TOKEN", "@")',
        'parser.add_argument("--hf_token", type=str, default="@")',
        'api_key: str | None = "@"',
        'COMET_KEY = "@"',
        "Namespace(lr=0.1, hf_token='@', seed=1)",
        "Command '['python', 'a.py', '--password', '@']' failed",
        '{"lr": 0.1, "apiKey": "@"}',
        '"{\\"password\\": \\"@\\"}"',
        "db:\n  password: @\n  port: 5432",
        "aws_secret_access_key = @",
    ],
)
@pytest.mark.parametrize("secret", ["swordfish", "hunter2", RANDOM])
def test_a_named_secret_is_hidden_and_the_rest_stays(template, secret):
    def filled(value):
        return template.replace("@", value).replace("<at>", "@")

    assert hide(filled(secret)) == filled("***")


@pytest.mark.parametrize(
    "template, secret",
    [
        ("401 for {}.", "hf_" + RANDOM),
        ("using {}", "ghp_" + RANDOM),
        ("Client('{}')", "sk-proj-" + RANDOM),
        *(("got {}", start + RANDOM) for start in ("api_org_", "github_pat_", "pypi-AgE", "xoxb-", "ya29.", "AIza")),
        ("got {}", "dapi" + "0a" * 16),
        ("https://discordapp.com/api/webhooks/{}", "1/a"),
        ("https://hooks.slack.com/services/{}", "T1/B2/c"),
        ("id {}", "AKIA" + "A1B2" * 4),
        ("got {}", f"eyJ{RANDOM}.{RANDOM}.{RANDOM}"),
        ("git clone https://{}@example.org/a.git", RANDOM),
        ("mysql://me:{}@example.org/a", "p@ss/w:rd"),
        ("wandb login --relogin {}", RANDOM),
        ('wandb.login(key="{}")', RANDOM),
        ('login("{}")', RANDOM),
        ("HF_TOKEN_WRITE={} python a.py", RANDOM),
        ("https://example.org/a?X-Amz-Signature={}&b=1", RANDOM),
        ("--password {}", "1234"),
        ("-----BEGIN RSA PRIVATE" + " KEY-----{}-----END RSA PRIVATE KEY-----", f"\n{RANDOM}\n{RANDOM}\n"),
    ],
)
def test_a_secret_is_known_by_its_shape(template, secret):
    assert hide(template.format(secret)) == template.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --max_tokens 512 --tokenizer gpt2 --pad_token '<pad>' --eos_token END --keyframes 4",
        "python train.py --use_auth_token --lr 0.1 --token_file secrets/hf.txt --sort_key length --patience 3",
        "python train.py --revision 0123456789abcdef0123456789abcdef01234567 data.label_key=fine --passes 2",
        "PWD=/home/me TOKENIZERS_PARALLELISM=false HF_TOKEN=$HF_TOKEN python -u train.py",
        "key=lambda",
        "rows = sorted(rows, key=lambda row: row[0]) + sorted(words, key=len)",
        "out = attention(query=q, key=k, value=v, key_padding_mask=mask)",
        'load(name, token=os.environ["HF_TOKEN"]); load(name, token=args.token); load(name, token=True)',
        "token = tokens[i]; key = name; self.key = nn.Linear(8, 8); self.cls_token = nn.Parameter(zeros)",
        'if token == "the": batch.get(key="image")',
        "loss/token: 0.53, ms_per_token=12.5, pass: 3, tokens: 1234567",
        "KeyError: 'label'; missing key: encoder.layers.0.weight",
        "blocks.0.key: the weights differ; cls_token: float32; token_embedding.weight: bfloat16",
        "in each pass: the same order",
        "http://localhost:8080/a@b ssh://git@example.org/a.git tcp://127.0.0.1:29500",
        "hf_hub_download(repo) and sk-learn-compatible-estimators",
    ],
)
def test_a_look_alike_stays_readable(text):
    assert hide(text) == text


def test_a_secret_of_the_environment_or_the_command_is_hidden_where_it_is_echoed(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVICE_API_KEY", "open sesame")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:swordfish@db/runs")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    monkeypatch.setenv("TOKENIZER", "bert-base")
    assert hide(f"open sesame, swordfish, bert-base, {tmp_path}") == f"***, ***, bert-base, {tmp_path}"
    assert Secrets(["a.py --token hunter2 --model resnet"]).hide("resnet refused hunter2") == "resnet refused ***"


def test_slices_of_a_line_show_no_part_of_a_secret():
    line = f'f("{RANDOM}", x)'
    spans = Secrets().spans(line, is_source=True)
    for cut in range(len(line) + 1):
        assert masked(line, spans, 0, cut) + masked(line, spans, cut) == 'f("***", x)'


def test_no_secret_survives_in_a_generated_command():
    draw = random.Random(0)
    names = ["hf_token", "api-key", "wandb.key", "password", "client_secret", "authToken", "db.pass"]
    for _ in range(2000):
        halves = ["".join(draw.choices(string.ascii_letters + string.digits, k=8)) for _ in range(2)]
        secret = "".join(draw.choices(string.punctuation + " é", k=draw.randrange(4))).join(halves)
        name = draw.choice(names)
        words = draw.choice([[f"--{name}", secret], [f"--{name}={secret}"], [f"{name}={secret}"]])
        command = shlex.join(["python", "train.py", "--lr", "0.1", *words, "--max_tokens", "512"])
        hidden = hide(command)
        assert not any(half in hidden for half in halves), command
        assert hidden.startswith("python train.py --lr 0.1 ") and hidden.endswith(" --max_tokens 512"), command
        assert hide(hidden) == hidden
        assert Secrets([command]).hide(f"refused {secret}!") == "refused ***!", command
