package main

import (
	"testing"
	"time"
)

// This file tests the key command.

func TestKeyCommandRerunsAfterCooldownWhenKeyIsRejected(t *testing.T) {
	c := &keyCommand{
		latestRun:   startTask(func() (string, error) { return "second", nil }),
		cooldownEnd: readWallClock().Add(time.Hour),
	}
	<-c.latestRun.done
	c.observeStatus(401, "", "second")
	assertEqual(t, "shouldRun during the cooldown", c.shouldRun(), false)
	c.cooldownEnd = readWallClock()
	assertEqual(t, "shouldRun after the cooldown", c.shouldRun(), true)
	c.rejectedRun = nil
	c.observeStatus(401, "", "first")
	assertEqual(t, "shouldRun after a late rejection of an older key", c.shouldRun(), false)
}
