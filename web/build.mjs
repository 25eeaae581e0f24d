// Bundles the add-on and the console: node build.mjs OUTPUT_FOLDER
import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { cp, rename } from "node:fs/promises";
import { join, resolve } from "node:path";
import { build } from "esbuild";

const out = resolve(process.argv[2]);
const absWorkingDir = import.meta.dirname;
process.chdir(absWorkingDir);

const addon = { absWorkingDir, entryPoints: ["addon/keepwire.ts"], bundle: true, target: "es2018" };
await build({ ...addon, format: "iife", globalName: "Keepwire", outfile: join(out, "keepwire.js") });
await build({ ...addon, format: "esm", outfile: join(out, "keepwire.mjs") });
const declare = ["--ignoreConfig", "--declaration", "--emitDeclarationOnly", "--outDir", out];
execFileSync(process.execPath, ["node_modules/typescript/bin/tsc", ...declare, ...addon.entryPoints], {
  stdio: "inherit",
});
await rename(join(out, "keepwire.d.ts"), join(out, "keepwire.d.mts"));

if (existsSync("console/main.tsx")) {
  await build({
    absWorkingDir,
    entryPoints: ["console/main.tsx"],
    outdir: join(out, "console"),
    bundle: true,
    minify: true,
    format: "esm",
    target: "es2022",
    loader: { ".svg": "dataurl" },
  });
  const filter = (path) => /^console$|\.(html|svg)$/.test(path);
  await cp("console", join(out, "console"), { recursive: true, filter });
}
