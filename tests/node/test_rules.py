from keepwire.hub.channel import Channel
from keepwire.settings.tenancy import App
from keepwire.tenants.policy import AccountQuota, AppPolicy


def app(when_slow):
    return App(id="1", key="k", secret="s", channels=[{"match": "a*", "when_slow": when_slow}])


def test_an_open_channel_follows_a_change_and_is_matched_only_when_next_used(monkeypatch):
    policy, matched = AppPolicy(app("drop"), AccountQuota(), stored=True), []
    used, _, rule = Channel("a1", policy), Channel("a2", policy), policy.rule
    assert used.rule(policy).when_slow == "drop"
    monkeypatch.setattr(policy, "rule", lambda name: matched.append(name) or rule(name))
    policy.update(app("latest"), policy.quota, stored=True)
    assert [used.rule(policy).when_slow for _ in range(2)] == ["latest", "latest"]
    assert matched == ["a1"]
