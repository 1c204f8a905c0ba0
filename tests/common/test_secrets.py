import pytest

from sb3_a2c_variants.common.secrets import hidden, looks_secret, revealed, scrubbed


@pytest.mark.parametrize("name", ["key", "api_key", "apiKey", "APIKEY", "db_password", "HF_TOKEN", "client_secret_id"])
def test_names_that_look_secret(name):
    assert looks_secret(name)


@pytest.mark.parametrize("name", ["monkey", "obs_key", "norm_obs_keys", "max_tokens", "author", "spin", "n_steps"])
def test_names_that_do_not(name):
    assert not looks_secret(name)


def test_hiding_keeps_secrets_apart_and_all_else_as_it_is():
    given = {"token": "first-one", "auth": ["second-one", None], "use_token": True, "url": "x://me:third-one@h/?a=b"}
    once = hidden(given)
    assert "-one" not in str(once) and once["token"] != once["auth"][0]
    assert once["use_token"] is True and once["url"].startswith("x://me:<hidden") and once["url"].endswith("@h/?a=b")
    assert hidden(once) == once
    assert "-one" not in scrubbed(str(given)) and revealed(scrubbed(str(given))) == str(given)
