import pytest

from keepwire.settings.sources import SettingsError, load


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("port = 1\nhost =\u00a0'a'", "no-break space"),
        ("host = \u201ca\u201d", "left double quotation mark"),
        ("```toml\nport = 1\n```", "remove the ```"),
    ],
)
def test_what_pasting_leaves_in_a_file_is_named(tmp_path, text, hint):
    (tmp_path / "pasted.toml").write_text(text, encoding="utf-8")
    with pytest.raises(SettingsError, match=hint):
        load(tmp_path / "pasted.toml", environ={})
