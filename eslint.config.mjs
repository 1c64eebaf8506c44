import js from "@eslint/js";
import globals from "globals";

// The page joins its scripts into one scope. Each lists what it shares in comments at its top.
export default [
  js.configs.recommended,
  {
    files: ["diffattn/ui/browser/*.js"],
    languageOptions: { sourceType: "script", globals: globals.browser },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" },
  },
];
