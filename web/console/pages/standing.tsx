// What an account should know now: an expiry that is near or past, and quotas that run out.
import { path, useResource } from "../api";
import { bytes, count, percent, utcDay, utcMoment } from "../format";
import type { Account, Quota } from "../types";
import { Notice, type Tone } from "../ui";

const WARNING_DAYS = 7;
const WARNING_SHARE = 0.8;

/** With `app`, other apps' own quotas are left out. */
export function StandingNotice({ name, app }: { name: string; app?: string }) {
  const account = useResource<Account>(path`accounts/${name}`, 5000).data;
  if (!account) return null;
  const quotas = (account.usage?.quotas ?? []).filter((quota) => !app || !quota.app || quota.app === app);
  const notices = [aboutExpiry(account), ...quotas.map(aboutQuota)].filter((notice) => notice !== undefined);
  return (
    <>
      {notices.slice(0, 5).map(([tone, text]) => (
        <Notice tone={tone}>
          {text}{" "}
          {account.billing_url && (
            <a href={account.billing_url} target="_blank" rel="noreferrer">
              Go to billing
            </a>
          )}
        </Notice>
      ))}
    </>
  );
}

function aboutExpiry({ state, expires, grace_ends }: Account): [Tone, string] | undefined {
  const cutOff = grace_ends && utcMoment(grace_ends);
  if (state === "suspended") return ["bad", "This account is suspended, so its clients are refused."];
  if (state === "expired")
    return [
      "bad",
      `The plan ran out on ${expires}, so clients are refused. After a renewal they come back by themselves.`,
    ];
  if (state === "grace")
    return ["warn", `The plan ran out on ${expires}. Its apps go on working until ${cutOff}.`];
  if (expires && expires < utcDay(-WARNING_DAYS))
    return [
      "warn",
      `The plan is paid until ${expires}. Without a renewal its apps stop working on ${cutOff}.`,
    ];
}

function aboutQuota({ name, used, limit, app }: Quota): [Tone, string] | undefined {
  if (!used || used < WARNING_SHARE * limit) return;
  const noun = name.replace(/^max_|_per_day$/g, "").replaceAll("_", " ");
  const amount = name.includes("bytes")
    ? `${bytes(limit)} of ${noun.replace(" bytes", "s")}`
    : `${count(limit)} ${noun}`;
  const daily = name.endsWith("_per_day") || name.startsWith("max_new_");
  const what = `${app ? `app ${app}'s` : "the plan's"} ${amount}${daily ? " a day" : ""}`;
  if (used < limit)
    return ["warn", `${percent(Math.floor((100 * used) / limit) / 100)} of ${what} are used.`];
  return ["bad", `All of ${what} are used, so more are refused${daily ? " until 00:00 UTC" : ""}.`];
}
