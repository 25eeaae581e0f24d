import { call } from "../api";
import { type Field, Form } from "../form";
import { Failure } from "../ui";

const FIELDS: Field[] = [
  { name: "account", label: "Account", required: true, autocomplete: "username" },
  { name: "password", label: "Password", kind: "password", required: true, autocomplete: "current-password" },
];

export function SignIn({ problem, onDone }: { problem?: Error; onDone(): Promise<void> }) {
  document.title = "Sign in · keepwire";
  return (
    <main class="signin stack">
      <h1 class="brand">
        <img src="icon.svg" alt="" width="32" height="32" /> keepwire
      </h1>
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
    </main>
  );
}
