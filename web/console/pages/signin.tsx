import type { ComponentChildren } from "preact";
import { ApiError, call } from "../api";
import { type Field, Form } from "../form";
import type { Values } from "../types";
import { Failure } from "../ui";

const FIELDS: Field[] = [
  { name: "account", label: "Account", required: true, autocomplete: "username" },
  { name: "password", label: "Password", kind: "password", required: true, autocomplete: "current-password" },
];

function Door({ title, children }: { title: string; children: ComponentChildren }) {
  document.title = `${title} · keepwire`;
  return (
    <main class="signin stack">
      <h1 class="brand">
        <img src="icon.svg" alt="" width="32" height="32" /> keepwire
      </h1>
      {children}
    </main>
  );
}

export function SignIn({ problem, onDone }: { problem?: Error; onDone(): Promise<void> }) {
  return (
    <Door title="Sign in">
      <Failure error={problem} />
      <div class="card">
        <Form
          fields={FIELDS}
          submit="Sign in"
          onSubmit={(given) => call("POST", "session", given).then(onDone)}
        />
      </div>
      <small>
        If you run this server, <code>keepwire login</code> prints a link that signs you in.
      </small>
    </Door>
  );
}

export function Invitation(props: { account: string; secret: string; onDone(): Promise<void> }) {
  const { account, secret, onDone } = props;
  const chosen = { kind: "password", required: true, autocomplete: "new-password" } as const;
  const fields: Field[] = [
    { ...FIELDS[0], locked: true },
    { ...chosen, name: "password", label: "New password", hint: "8 characters or more." },
    { ...chosen, name: "again", label: "The same again" },
  ];
  const accept = async ({ password, again }: Values) => {
    if (password !== again) throw new ApiError("", 0, "", [{ path: "again", text: "is not the same" }]);
    await call("POST", "session/invitation", { account, secret, password });
    location.replace("#/");
    await onDone();
  };
  return (
    <Door title="Choose a password">
      <div class="card">
        <Form fields={fields} values={{ account }} submit="Set the password and sign in" onSubmit={accept} />
      </div>
      <small>
        <a href="#/">Sign in with a password that you have</a>
      </small>
    </Door>
  );
}
