"""Step 4: how a nest's loops are cut, ordered and bound, and where its values live."""
