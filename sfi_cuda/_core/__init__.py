"""The method, once, for every host: its layout, state, plan and prefill."""
