"""Works until the test has acted, and a little longer."""

from rank import await_test, save, say

await_test()
save(3)
say("trained")
